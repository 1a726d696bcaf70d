"""Each feature, on inputs that are not the headline's, beside the fastest eager peer. Worst first.

`python -m benchmarks.sweep holes LoRA` runs the cases with these words, and writes nothing.
"""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

import prenorm
from benchmarks.peers import Textbook, eager_peers
from benchmarks.steps import Ours, check_agreement, steps_for
from benchmarks.timing import race, report, table
from benchmarks.workloads import Workload

Contenders = tuple[nn.Module, dict[str, nn.Module]]  # ours, and the peers


def plain(encoder: prenorm.Encoder, maps: bool) -> Contenders:
    return Ours(encoder, maps), eager_peers(encoder, maps)


def default_blocks(encoder: prenorm.Encoder, maps: bool) -> Contenders:
    for block in encoder.blocks:
        block.skip_padding = False
    return Ours(encoder, maps, one_by_one=True), eager_peers(encoder, maps)


def frozen(encoder: prenorm.Encoder, maps: bool) -> Contenders:
    return Ours(prenorm.freeze(encoder), maps), eager_peers(encoder, maps)


def compiled(encoder: prenorm.Encoder, maps: bool) -> Contenders:
    torch.compiler.reset()
    return Ours(torch.compile(encoder, dynamic=True), maps), {"our eager": Ours(encoder, maps)}


def changed(change: Callable[[nn.Module], object]) -> Callable[..., Contenders]:
    """Ours and the textbook's, with the same change made to each block."""

    def build(encoder: prenorm.Encoder, maps: bool) -> Contenders:
        for block in encoder.blocks:
            change(block)
        encoder.to(next(encoder.parameters())).train(encoder.training)
        peers = {"textbook": Textbook(encoder, maps=maps)} | (
            {} if maps else {"SDPA": Textbook(encoder, sdpa=True)}
        )
        return Ours(encoder, maps), {
            name: peer.train(encoder.training) for name, peer in peers.items()
        }

    return build


def selected(choice: prenorm.Select) -> Callable[..., Contenders]:
    def build(encoder: prenorm.Encoder, maps: bool) -> Contenders:
        class Sliced(Textbook):
            def forward(self, x, mask):
                out, whole = super().forward(x, mask)
                return out, [
                    layer.mean(1, True) if choice.average_heads else layer[:, choice.heads]
                    for layer in whole
                ]

        return Ours(encoder, choice), {
            "textbook": Sliced(encoder, maps=True).train(encoder.training)
        }

    return build


def lora(block: nn.Module) -> None:
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["qkv", "out"]), block)


def llama_like(block: nn.Module) -> None:
    width = block.d_model
    block.norm1, block.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
    block.ffn = prenorm.feed_forward(
        width, 3 * width, activation=prenorm.Gated(nn.SiLU()), bias=False
    )
    block.attn.rotary = prenorm.Rotary(width // block.num_heads)


def windowed(window: prenorm.Window) -> Callable[..., Contenders]:
    return changed(lambda block: setattr(block.attn, "window", window))


class Case(NamedTuple):
    what: str
    work: Workload
    build: Callable[..., Contenders] = plain
    modes: tuple[str, ...] = ("inference", "maps", "training")
    threads: int | None = None
    autocast: bool = False


def cases() -> Iterator[Case]:
    usual, without_maps = Workload(12, 150, 192, 6, 0.5), ("inference", "training")
    yield Case("one token", Workload(1, 1, 512, 8, None))
    yield Case("one sentence", Workload(1, 21, 384, 12, None))
    yield Case(
        "one sentence, frozen", Workload(1, 21, 384, 12, None), frozen, ("inference", "maps")
    )
    yield Case("one paragraph", Workload(1, 140, 384, 12, None))
    yield Case("narrow and small", Workload(4, 30, 32, 2, 0.7))
    yield Case("narrow", Workload(64, 60, 32, 4, 0.5))
    yield Case("2,000 short sequences", Workload(2000, 12, 64, 4, 0.6))
    yield Case("2,000 single tokens", Workload(2000, 1, 128, 4, None))
    yield Case("16,384 tokens", Workload(1, 16_384, 64, 1, None, layers=1), modes=("inference",))
    yield Case("one long sequence", Workload(1, 2100, 128, 2, None))
    yield Case("wide", Workload(3, 70, 1280, 16, 0.6, layers=1))
    yield Case("odd head size", Workload(9, 77, 231, 7, 0.6))
    yield Case("no padding", usual._replace(real=None))
    yield Case("almost no padding", usual._replace(batch=2, real=0.98))
    yield Case("95% padding", Workload(40, 200, 128, 4, 0.05))
    yield Case("left padding", usual._replace(side="left"))
    yield Case("holes", usual._replace(side="holes"))
    yield Case("default blocks", usual, default_blocks)
    yield Case("default blocks, holes", usual._replace(side="holes"), default_blocks)
    yield Case("one thread", usual, threads=1)
    for dtype in (torch.float64, torch.bfloat16):
        yield Case(str(dtype), usual._replace(dtype=dtype))
    yield Case("torch.float16", Workload(6, 60, 96, 3, 0.5, dtype=torch.float16))
    yield Case("autocast", usual, autocast=True)
    yield Case("autocast, no padding", usual._replace(real=None), autocast=True)
    yield Case("frozen", usual, frozen, ("inference", "maps"))
    yield Case("LoRA", usual, changed(lora))
    yield Case(
        "hook on a child", usual, changed(lambda b: b.ffn[0].register_forward_hook(lambda *_: None))
    )
    yield Case(
        "hook on a block", usual, changed(lambda b: b.register_forward_hook(lambda *_: None))
    )
    yield Case("RMSNorm, SwiGLU, rotary", usual, changed(llama_like))
    yield Case("local window", Workload(2, 1000, 128, 4, None), windowed(prenorm.Window(32, 32)))
    yield Case("causal", Workload(2, 1000, 128, 4, None), windowed(prenorm.Window.causal()))
    yield Case("Select two heads", usual, selected(prenorm.Select(heads=[0, 3])), ("maps",))
    yield Case("Select the mean", usual, selected(prenorm.Select(average_heads=True)), ("maps",))
    yield Case("compiled", usual, compiled, without_maps)
    yield Case("compiled, one sentence", Workload(1, 21, 384, 12, None), compiled, without_maps)


def measure(case: Case, mode: str) -> tuple[float, list]:
    training, maps, work = mode == "training", mode == "maps", case.work
    encoder, threads = work.encoder(), torch.get_num_threads()
    torch.set_num_threads(case.threads or threads)
    with torch.autocast(
        next(encoder.parameters()).device.type, torch.bfloat16, case.autocast, cache_enabled=False
    ):
        ours, peers = case.build(encoder.train(training), maps)
        if not training:
            check_agreement({"ours": ours} | peers, work, 3e-2 if case.autocast else None)
        times = race(steps_for({"ours": ours} | peers, work, training), 0.5, 3, burst=0.06)
    torch.set_num_threads(threads)
    peer = min(peers, key=times.get)
    ratio = times[peer].seconds / times["ours"].seconds
    line = [case.what, work, mode, times["ours"], f"{times[peer]} ({peer})", f"{ratio:.2f}"]
    print(*line, sep=" | ", file=sys.stderr)
    return ratio, line


def main() -> None:
    words = sys.argv[1:]
    chosen = [case for case in cases() if not words or any(word in case.what for word in words)]
    results = sorted(
        (measure(case, mode) for case in chosen for mode in case.modes), key=lambda r: r[0]
    )
    if not words:
        header = ["case", "B x T x D", "mode", "ours, ms", "fastest peer, ms", "ratio"]
        note = "The peer of a compiled call is our own eager one."
        report("sweep", "Sweep", f"{note}\n\n{table(header, [line for _, line in results])}")


if __name__ == "__main__":
    main()

"""Run by `test_distributed.py` under torchrun. Rank 1 gets nothing but padding."""

import copy
import gc
import itertools
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from prenorm import Encoder, TransformerBlock
from prenorm.kernels.cpu.graph import PACKED, Dense
from prenorm.kernels.cpu.recorder import Recorder
from tests.support import assert_all_close, mask_of, operators, shaken


def distribute(encoder, engine, mixed=False):
    if engine == "ddp":
        return DistributedDataParallel(encoder)
    policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32)
    for module in (*encoder.blocks, encoder):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return encoder


def loss_of(model, x, mask):
    out, maps = model(x, mask, need_weights=True)
    return out.float().sin().sum() + maps[0].float().square().sum()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_gradients(original, x, mask, engine, checkpoint, mixed):
    alone, encoder = copy.deepcopy(original), copy.deepcopy(original)
    (loss_of(alone, x.flatten(0, 1), mask.flatten(0, 1)) / 2).backward()
    encoder.checkpoint = checkpoint == "ours"
    if checkpoint == "wrapper":
        apply_activation_checkpointing(encoder, check_fn=lambda m: isinstance(m, TransformerBlock))
    model, rank = distribute(encoder, engine, mixed), dist.get_rank()
    for _ in range(2):  # DDP reports a parameter without a gradient at the second step
        model.zero_grad()
        with (
            operators() as ran,
            mock.patch.object(
                Recorder, "record", autospec=True, side_effect=Recorder.record
            ) as record,
        ):
            with torch.autocast("cpu", enabled=mixed and engine == "ddp"):
                loss = loss_of(model, x[rank], mask[rank])
            loss.backward()
    assert "RunGraphBackward" in ran and "aten::addmm" not in ran  # it ran on our kernels
    results = [call.args[1] for call in record.call_args_list if isinstance(call.args[2], Dense)]
    assert {result.lead for result in results} == {PACKED}  # every linear layer had packed tokens
    grads = [whole(parameter.grad) for parameter in model.parameters()]
    assert_all_close(grads, [p.grad for p in alone.parameters()], 3e-2 if mixed else 2e-5)


def check_resuming(original, x, mask, engine, folder):
    def start(encoder):
        model = distribute(encoder, engine)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def step(model, optimizer):
        loss_of(model, x[dist.get_rank()], mask[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [whole(parameter.detach()).clone() for parameter in model.parameters()]

    first, second = start(copy.deepcopy(original)), start(Encoder(2, 128, 4, 64).eval())
    step(*first)
    dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=folder)
    state = dict(enumerate(get_state_dict(*second)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
    assert_all_close(step(*second), step(*first), tolerance=1e-6)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    original, x = shaken(Encoder(2, 128, 4, 64)), torch.randn(2, 3, 60, 128)
    mask = mask_of([60, 9, 20, 0, 0, 0], 60).view(2, 3, 60)
    for engine in ("ddp", "fsdp"):
        for checkpoint, mixed in itertools.product((None, "ours", "wrapper"), (False, True)):
            check_gradients(original, x, mask, engine, checkpoint, mixed)
        check_resuming(original, x, mask, engine, f"{sys.argv[1]}/{engine}")
    print("all checks passed", flush=True)
    gc.collect()  # if DDP outlives the process group, gloo can deadlock as it shuts down
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

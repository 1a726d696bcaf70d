"""Trains the demo's model on several devices, and resumes from its last checkpoint.

    torchrun --nproc-per-node 2 -m examples.distributed --engine fsdp

It uses NCCL where there are GPUs, and gloo where there are none.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples.classifier import MAX_WORDS, Classifier, train_step
from examples.corpus import Vocabulary, docstrings


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    training, _ = docstrings()
    vocabulary = Vocabulary(text for text, _ in training)
    batches = vocabulary.batches(training[rank::ranks], 16, MAX_WORDS)

    torch.manual_seed(0)
    model = Classifier(len(vocabulary)).to(device)
    model.encoder.checkpoint = True
    if options.engine == "ddp":
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device.type, (ranks,))
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for module in (*model.encoder.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    step = 0
    if (options.folder / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=options.folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        step = saved["step"]

    while step < options.steps:
        torch.manual_seed(step * ranks + rank)  # each rank its own dropout, the same on resuming
        ids, labels = batches[step % len(batches)]
        with torch.autocast(device.type, torch.bfloat16, enabled=options.engine == "ddp"):
            loss = train_step(model, optimizer, ids.to(device), labels.to(device))
        step += 1
        if rank == 0 and (step % 20 == 0 or step == options.steps):
            print(f"step {step}: loss {loss:.3f}", flush=True)

    dcp.save(state(step), checkpoint_id=options.folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["ddp", "fsdp"], default="fsdp")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--folder", type=Path, default=Path("out/distributed"))
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(options, device)
    gc.collect()  # if DDP outlives the process group, gloo can deadlock as it shuts down
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

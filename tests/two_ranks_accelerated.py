"""Run by `test_accelerate_parallel.py` under torchrun: an accelerated model beside its twin."""

import copy
import gc

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from prenorm import accelerate
from tests.families import inputs_for, tiny
from tests.support import assert_all_close, operators
from tests.two_ranks import whole


def distribute(model, engine):
    if engine == "ddp":
        return DistributedDataParallel(model)
    for module in (*(model.bert.encoder.layer if engine == "fsdp by layer" else ()), model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    original = tiny("Bert", "ForSequenceClassification")
    batches = [inputs_for("Bert") | {"labels": torch.tensor([0, 1, 1])} for _ in range(2)]
    alone = copy.deepcopy(original)
    (sum(alone(**batch).loss for batch in batches) / 2).backward()
    for engine in ("ddp", "fsdp", "fsdp by layer"):
        for first in (True, False):
            model = copy.deepcopy(original)
            model = distribute(accelerate(model), engine) if first else distribute(model, engine)
            model = model if first else accelerate(model)
            for _ in range(2):  # DDP reports a parameter without a gradient at the second step
                model.zero_grad()
                with operators() as ran:
                    model(**batches[dist.get_rank()]).loss.backward()
            # A layer that is sharded has hooks, and so runs its own code.
            assert ("RunGraphBackward" in ran) == (engine != "fsdp by layer"), engine
            grads = [whole(parameter.grad) for parameter in model.parameters()]
            assert_all_close(grads, [parameter.grad for parameter in alone.parameters()])
    print("all checks passed", flush=True)
    del model
    gc.collect()  # if DDP outlives the process group, gloo can deadlock as it shuts down
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""How threads share a program. All run `work`, and go through the steps together.

A thread starts with its own run of a step's jobs, so that from step to step it meets the same
tokens, which are in its cache. Then it helps the others with theirs. A step ends when its jobs are
done, not when all threads have come: so the result is right however many threads OpenMP grants.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import attention, linear, maps, norm, pointwise, product, records, rotary
from . import attention_backward as backward
from .language import Builder, implement, inline, llvm_type, numba_type, separate
from .records import RECORD_BYTES, Launch
from .vectors import (
    add_atomically,
    load_atomically,
    load_integer,
    pause,
    store_integer,
    thread_number,
    yield_core,
)

_SPINS = 2000  # after these, the thread that is waited for may need this one's core


class Step(NamedTuple):
    kernel: int
    counters: int
    """The address of the count of jobs that are done. Each thread's count of jobs taken follows."""
    counter_stride: int
    thread: int
    threads: int
    scratch: int
    """This thread's. It starts with the step's record."""


def _reader(record: type) -> Callable[[int], Any]:
    """A primitive that reads a record of this type from memory."""

    def read_record(address: int) -> Any: ...

    def emit(b: Builder, address: Any) -> Any:
        return b.load(b.inttoptr(address, llvm_type(record).as_pointer()), align=8)

    implement(read_record, numba_type(record)(numba_type(int)), emit)
    return read_record


@separate
def _wait_for(counter: int, count: int) -> None:
    spins = 0
    while load_atomically(counter) < count:
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            yield_core()


def _runner(
    record: type,
    count_jobs: Callable[[Any, int], int],
    do_job: Callable[[Any, int, int, int], None],
) -> Callable[[Step], None]:
    """A function that runs this thread's share of a step, if the step is of this kernel."""
    number, read_record = records.KERNELS.index(record), _reader(record)

    @inline
    def run(step: Step) -> None:
        if step.kernel != number:
            return
        arguments, done = read_record(step.scratch), 0
        jobs = count_jobs(arguments, step.threads)
        batch = 1 + jobs // (32 * step.threads)
        for turn in range(step.threads):
            owner = (step.thread + turn) % step.threads
            first, end = owner * jobs // step.threads, (owner + 1) * jobs // step.threads
            taken = step.counters + (1 + owner) * step.counter_stride
            while first + load_atomically(taken) < end:
                start = first + add_atomically(taken, batch)
                for job in range(start, min(start + batch, end)):
                    do_job(arguments, job, step.threads, step.scratch + RECORD_BYTES)
                    done += 1
            if done:
                add_atomically(step.counters, done)
                done = 0
            if load_atomically(step.counters) == jobs:
                return
        _wait_for(step.counters, jobs)

    return run


_linear = _runner(records.Linear, linear.linear_jobs, linear.linear)
_product = _runner(records.Product, product.product_jobs, product.product)
_pointwise = _runner(records.Pointwise, pointwise.pointwise_jobs, pointwise.pointwise)
_column_sums = _runner(records.ColumnSums, pointwise.column_sums_jobs, pointwise.column_sums)
_regroup = _runner(records.Regroup, pointwise.regroup_jobs, pointwise.regroup)
_norm = _runner(records.Norm, norm.norm_jobs, norm.norm)
_norm_backward = _runner(records.NormBackward, norm.norm_backward_jobs, norm.norm_backward)
_rotary = _runner(records.Rotary, rotary.rotary_jobs, rotary.rotary)
_attention = _runner(records.Attention, attention.attention_jobs, attention.attention)
_maps = _runner(records.AttentionMaps, maps.maps_jobs, maps.maps)
_deltas = _runner(records.AttentionDeltas, backward.deltas_jobs, backward.deltas)
_gradients = _runner(records.AttentionBackward, backward.gradients_jobs, backward.gradients)
_read_launch = _reader(Launch)


def work(address: int) -> None:
    launch = _read_launch(address)
    thread = thread_number() if launch.threads > 1 else 0
    scratch = launch.scratch + thread * launch.scratch_bytes
    row, variables = launch.program, launch.variables
    for count in range(launch.steps):
        number, words = load_integer(row, 0), load_integer(row, 1)
        for index in range(words):
            row += 40
            word = load_integer(row, 0)
            word += load_integer(row, 1) * load_integer(variables, load_integer(row, 2))
            word += load_integer(row, 3) * load_integer(variables, load_integer(row, 4))
            store_integer(scratch, index, word)
        row += 40
        counters = launch.counters + 8 * count
        step = Step(number, counters, launch.counter_stride, thread, launch.threads, scratch)
        _linear(step)
        _product(step)
        _pointwise(step)
        _column_sums(step)
        _regroup(step)
        _norm(step)
        _norm_backward(step)
        _rotary(step)
        _attention(step)
        _maps(step)
        _deltas(step)
        _gradients(step)

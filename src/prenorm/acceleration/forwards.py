"""The `forward` that an accelerated module gets. It is set on the instance, never on a class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from prenorm.acceleration.family import Family
from prenorm.acceleration.state import State
from prenorm.acceleration.views import EncoderView
from prenorm.layer import ACCELERATED
from prenorm.runtime import internals
from prenorm.runtime.context import Declined, interception

Inputs = dict[str, Any]


class Forward:
    """Looks like the bound method that it covers, as other libraries inspect and wrap that."""

    __name__ = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        parameters = self.__signature__.parameters.values()
        self.names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.installed = False

    def install(self) -> None:
        self.installed = True
        vars(self.module).update({"forward": self, ACCELERATED: self})
        internals.leave_out_of_replicas(self.module, "forward", ACCELERATED)

    def remove(self) -> None:
        """Another library may have wrapped this since. It then passes each call on."""
        self.installed, own = False, vars(self.module)
        del own[ACCELERATED]
        if own.get("forward") is self:
            del own["forward"]
        internals.leave_out_of_replicas(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(self.names, args, strict=False)) | kwargs
        if not self.installed or len(inputs) != len(args) + len(kwargs):
            return self.original(*args, **kwargs)  # which says what is wrong with the arguments
        return self.run(inputs)

    def run(self, inputs: Inputs) -> Any:
        raise NotImplementedError

    def prepare_to_freeze(self) -> None:
        """Called on the copy that becomes a snapshot."""

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __code__(self) -> Any:
        return type(self.module).forward.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            original = functools.partial(type(module).forward, module)
            return vars(module).get(ACCELERATED, original)(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.module).forward)
        return forward


class TrunkForward(Forward):
    """That of a module whose layers our blocks stand in for."""

    def __init__(self, trunk: nn.Module, family: Family, skip_padding: bool) -> None:
        super().__init__(trunk)
        self.view = EncoderView(trunk, family, skip_padding)
        self.why_unskipped: str | None = None
        """Why `accelerate` has turned `skip_padding` off, if it has."""

    def run(self, inputs: Inputs) -> Any:
        state = self.view.state()
        if reason := state.refusal or state.hook or self.refuses(inputs):
            return self.decline(reason, inputs)
        if interception.active and not self.view.skip_padding:
            interception.note = self.why_unskipped
        return self.compute(state, inputs)

    def decline(self, reason: str, inputs: Inputs) -> Any:
        if interception.active:
            raise Declined(reason)
        return self.original(**inputs)

    def refuses(self, inputs: Inputs) -> str | None:
        """What in these arguments our blocks cannot run."""
        raise NotImplementedError

    def compute(self, state: State, inputs: Inputs) -> Any:
        raise NotImplementedError

    def example(self) -> Inputs:
        """A small input, with padding where the model takes any."""
        raise NotImplementedError

    def compared(self, output: Any, inputs: Inputs) -> Tensor:
        """The part of an output that must not change: the real tokens."""
        raise NotImplementedError

    def knows(self, holder: nn.Module) -> bool:
        """Whether this is a task's model that says, at each call, which padding it reads."""
        return False

    def heads_among(self, holders: list[nn.Module]) -> list[Forward]:
        """The forwards with which they say it."""
        return []

    def prepare_to_freeze(self) -> None:
        if refusal := self.view.state().refusal:
            raise ValueError(f"cannot freeze this {type(self.module).__name__}: {refusal}")

# A `call` is a Call whose link is connected. A function that takes tensors raises Unfit before the
# group hears of the call.

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

_Maybe = Tensor | None

def bind(**objects: object) -> None: ...
def address_of(tensor: Tensor) -> int: ...
def is_watched() -> bool: ...
def get_checkpoint() -> Any: ...
def set_checkpoint(context: object) -> None: ...
def sit_out(group: object, running: tuple[tuple[bytes, Sequence[_Maybe]], ...]) -> None: ...

# Returns y, and the doubles of a Saved. It updates the call's running statistics.
def forward(call: object, wants_backward: bool, /) -> tuple[Tensor, UntypedStorage]: ...

# Makes the y of an earlier call again, with no exchange.
def recompute(
    link: object,
    x: Tensor,
    mask: _Maybe,
    residual: _Maybe,
    saved: UntypedStorage,
    activation: object,
    /,
) -> Tensor: ...

# These take the fields of a Forward and of a Backward. In place of raising Unfit, they return
# fallback(error, fields). The first returns its result and a Saved. It updates the running
# statistics, or fills them from `earlier`. The second may get the arguments of a
# convolution_backward too. It runs that during its exchange, and returns its results too.
def forward_operator(
    fallback: Callable[[Exception, Any], Any], earlier: Sequence[_Maybe] | None, /, *fields: object
) -> tuple[Tensor, Tensor]: ...
def backward_operator(
    fallback: Callable[[Exception, Any], Any], /, *fields: object
) -> tuple[_Maybe, ...]: ...

# Returns the fields of a Kept.
def choose_kept(
    activation: object, x: Tensor, weight: _Maybe, residual: _Maybe, mask: _Maybe, y: Tensor, /
) -> tuple[Tensor, _Maybe, _Maybe, _Maybe]: ...

# Returns y, with its node. `dispatch` stands in for `forward`, and y also depends on `anchor`.
def add_node(
    call: object, dispatch: Callable[..., object] | None, wants_backward: bool, anchor: _Maybe, /
) -> Tensor: ...
def node_forward(node: object, *inputs: _Maybe) -> Tensor: ...
def make_apply(node_class: type) -> object: ...

# Each does what the route would, with the layer's own tensors or with a Call, if that is a direct
# call of the library. Otherwise it does nothing, and returns None.
def run_usual_layer(
    layer: nn.Module, x: Tensor, residual: _Maybe, activation: object, mask: _Maybe, /
) -> _Maybe: ...
def run_usual_call(call: object, /) -> _Maybe: ...

# Returns finish(follow(args, kwargs)()). After an exception it calls finish(None).
def run_pass(
    follow: Callable[..., Any], finish: Callable[[Any], object], /, *args: object, **kwargs: object
) -> object: ...

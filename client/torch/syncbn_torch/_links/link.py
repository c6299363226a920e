"""All that a synchronized layer has beyond plain batch norm. A layer is synchronized if it has a
link, however it came by it, and it keeps one link for life. A copy gets a new one."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import weakref
from collections import deque
from typing import Callable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn

from syncbn_torch import _pickles
from syncbn_torch._compat.modules import BatchNormBase
from syncbn_torch._errors import BadInput, SyncBNError
from syncbn_torch._groups import watchdog
from syncbn_torch._groups.group import Group
from syncbn_torch._groups.scope import Scope
from syncbn_torch._groups.session import Session, current_group, session_for
from syncbn_torch._native import extension
from syncbn_torch._native.library import add_advice, library

from . import announcement, models
from .names import UNNAMED, Name, name_layer
from .outcome import Outcome

# The one attribute by which a layer holds its link.
LINK = "_syncbn"
_MOST_PENDING_CALLS = 256


class Layer(BatchNormBase):
    """For annotations: a batch-norm layer of any class, with a link and its options."""

    _syncbn: Link
    _syncbn_channel_last: bool
    _syncbn_activation: str
    _syncbn_slope: float


_keys = itertools.count()
_by_key: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
# By the address of a token, for as long as its memory lasts.
_by_token: dict[int, weakref.ref[Link]] = {}


class Link:
    """The extension reads `session`, `group`, `name`, `pending`, `run_skipping` and `observer`."""

    def __init__(self, scope: Scope, path: str = "") -> None:
        # The path is that in the first model which all ranks have converted or wrapped.
        self.scope, self.path = scope, path
        # An installed layer's link is left out of its pickles, and its own forward is not watched.
        self.is_converted = True
        # But the own forward is watched if the link comes from a DistributedDataParallel.
        self.is_wrapped = False
        self.layer: Callable[[], nn.Module | None] | None = None
        self.kind: type[nn.Module] = BatchNormBase
        self.has_own_forward = False
        self.fuses, self.recomputes, self.fusion = False, False, Outcome()
        # While a model with allow_skips is running, this runs the layer's calls.
        self.run_skipping: Callable[..., Tensor] | None = None
        # During a check, this runs each synchronized call.
        self.observer: Callable[..., Tensor] | None = None
        self.session: Session | None = None
        self.token: Tensor | None = None
        self.key = next(_keys)
        _by_key[self.key] = self

    def __reduce__(self) -> tuple[object, ...]:
        fields = self.scope, self.path, self.kind, self.is_converted, self.fuses, self.recomputes
        return _pickles.reduce_to("link", *fields)

    def move_to(self, scope: Scope) -> None:
        if scope.name != self.scope.name:
            self.session = None
        self.scope = scope

    def place_token(self, layer: nn.Module) -> None:
        """The token stands for this link in a compiled graph. The compiler would make a graph for
        each key, but equal blocks can share one that takes a tensor. CUDA graphs want it on the
        layer's device, and leave a Parameter at its address."""
        device = torch.device("cpu")
        # A layer may be half built, or hold stand-ins for its tensors.
        with contextlib.suppress(AttributeError):
            tensors = (*layer.named_buffers(recurse=False), *layer.named_parameters(recurse=False))
            device = next((tensor.device for _, tensor in tensors if tensor.is_cuda), device)
        if self.token is None or self.token.device != device:
            with torch.inference_mode(mode=False):
                value = torch.full((), self.key, device=device)
                self.token = nn.Parameter(value, requires_grad=False)
            if type(self.token) is nn.Parameter:
                address = self.token.data_ptr()
                _by_token[address] = weakref.ref(self)
                weakref.finalize(self.token.untyped_storage(), _by_token.pop, address, None)

    def connect(self) -> Group:
        if not extension.is_connected(self):
            self._enter()
        return self.group

    def _enter(self) -> None:
        layer = self.layer() if self.layer else None
        paths = [self.path] if self.path or layer is None else models.find_paths(layer)
        forms = not current_group(self.scope)
        try:
            session = session_for(self.scope, f'layer "{paths[0] or UNNAMED}"')
        except SyncBNError as error:
            raise add_advice(error) from None
        if forms and layer is not None:
            links = max(map(self._find_alike, models.find_models(layer)), key=len)
            outcomes, fuses = [each.fusion for each in links], any(each.fuses for each in links)
            announcement.announce(self.scope, session.group, self.fusion, outcomes, fuses=fuses)
        self.name = name_layer(session, self.key, paths, is_given=bool(self.path))
        self.session, self.group = session, session.group
        # The statistics of forward calls that have not been differentiated.
        self.pending: deque[weakref.ref[UntypedStorage]] = deque(maxlen=_MOST_PENDING_CALLS)

    def _find_alike(self, model: nn.Module) -> list[Link]:
        links = (layer._syncbn for _, layer in layers_in(model) if layer.training)
        return [link for link in links if link.scope.name == self.scope.name]

    def name_for_backward(self, saved: UntypedStorage) -> Name:
        """Ranks must differentiate a layer's calls in one order. Usually that is from the last."""
        if announcement.waiting:
            announcement.log_waiting(at_exit=False)
        pending = self.pending
        for later, call in enumerate(reversed(pending)):
            if call() is saved:
                del pending[-1 - later]
                if later:
                    return Name(f"{self.name.text} (its call before the last {later})")
                break
        return self.name

    def backward_is_wanted(self) -> bool:
        """By any rank, for the call that has just been made."""
        wanted = ctypes.c_bool()
        self.connect().call(library.syncbn_backward_is_wanted, wanted)
        return wanted.value

    def refusal(self, error: Exception) -> Exception:
        """Makes the other ranks fail at once too, and returns what to raise here."""
        group = self.connect()
        if isinstance(error, ValueError):
            error = BadInput(f'layer "{self.name.text}": {error}')
        group.reject(error)
        return error

    # For the extension

    def failure(self, status: int) -> BaseException:
        error = self.group.failure(status)
        if not isinstance(error, SyncBNError):
            return error
        # On the host every rank learns of it in this very call, so all can go on to the next batch.
        if error.code == "TOO_FEW" and self.session and not self.group.is_on_gpu:
            self.session.has_expired = True
        return add_advice(error)

    def watch_gpu(self) -> None:
        watchdog.watch(self.group)

    def open_range(self, direction: str) -> Callable[[], None]:
        """Returns what closes it."""
        stack = contextlib.ExitStack()
        stack.enter_context(torch.profiler.record_function(f"syncbn {direction}: {self.name.text}"))
        return stack.close


def link_of(module: nn.Module) -> Link | None:
    return module.__dict__.get(LINK)


def layers_in(model: nn.Module) -> Iterator[tuple[str, Layer]]:
    """Those that have a link, with their paths."""
    return ((path, part) for path, part in models.paths_in(model) if link_of(part))  # type: ignore[misc]


def give_paths(model: nn.Module) -> None:
    """For a model that all ranks have."""
    for path, layer in layers_in(model):
        layer._syncbn.path = layer._syncbn.path or path


def find_link(key: int, token: Tensor | None) -> Link:
    """An operator has one or the other. A token that a hook has copied still has its value."""
    link = _by_key.get(key)
    if token is not None:
        reference = _by_token.get(token.data_ptr())
        link = (reference and reference()) or _by_key.get(int(token))
    if link is None:
        message = "the graph trains a synchronized layer that this process does not have"
        raise SyncBNError(message, "STATE")
    return link


extension.bind(find_link=find_link, links_by_token=_by_token, announcements=announcement.waiting)

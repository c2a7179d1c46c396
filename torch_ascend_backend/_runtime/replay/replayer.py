"""`replay`: when a graph is captured, and which capture, if any, may serve a call.

A capture fixes every size, number and address that it was made with, so all of them are in the key
that finds it. Inputs that change address are copied into buffers instead, and leave the key.
"""

import os
import threading
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._codegen.program import Compiled, Program
from ..._common.notices import warn_once
from ..._torch_private.features import REPLAY
from ...fx_passes.graph.context import Options
from .. import npu_device
from ..kernel_site import KernelSite
from ..support import is_plain
from .capture import Capture, is_on_npu, storage_id

_MOST_SIGNATURES = 8  # Each capture has a memory pool of its own.
_REMEMBERED_SIGNATURES = 256
_WASTED_CAPTURES = 8  # That many may be discarded, and one more for every 8 replays.
_SHARE_OF_MEMORY = 0.25  # For all captures together, beyond the first of each graph.

# The storages that forward captures lend, or read parameters from: a backward reads them in place.
_anchors: weakref.WeakValueDictionary[int, Capture] = weakref.WeakValueDictionary()
_extra_captures: weakref.WeakSet[Capture] = weakref.WeakSet()
_capturing = threading.Lock()  # torch_npu allows one capture at a time.

_Sites = Sequence[KernelSite]


class _Key(NamedTuple):
    signature: Hashable  # The stream, the inputs' layouts, and the values of those on the host.
    addresses: tuple[int | None, ...]  # Of each input that is read in place.


class Replayer:
    """Called as the graph is. `reason` says why the last call was not a replay, if it was not."""

    def __init__(self, graph: Compiled, program: Program, sites: _Sites, options: Options) -> None:
        assert program.replay
        self.reason: str | None = None
        self._graph = graph
        self._sites = sites
        self._plan = program.replay
        self._phase = program.phase
        self._obstacle: str | None = None
        self._lock = threading.Lock()
        self._captures: dict[_Key, Capture] = {}
        self._seen: set[Hashable] = set()
        self._first_places: dict[int, tuple[private.StorageWeakRef, int]] = {}
        self._moving: set[int] = set()  # The inputs that have been seen in two places.
        self._kept: set[int] = set()  # The outputs that callers keep until the next call.
        self._replays = 0
        self._wasted = 0  # Captures that had to be discarded.
        if not REPLAY.is_available:  # The user has been warned.
            self.reason = self._obstacle = "this torch lacks a private name that replay needs"
        elif obstacle := self._plan.obstacle or _setting_in_the_way(options, sites):
            self._give_up(obstacle)

    def __call__(self, args: list[object]) -> Sequence[object]:
        if self._obstacle or not self._lock.acquire(blocking=False):
            return self._graph(args)
        try:
            if isinstance(found := self._capture_for(args), Capture):
                outputs = found.replay(args, self._kept)
                self.reason = None
                self._replays += 1
                args.clear()
                return outputs
        finally:
            self._lock.release()
        self.reason = found
        return self._graph(args)

    def _capture_for(self, args: list[Any]) -> Capture | str:
        """The capture that serves this call, made now if need be, or why there is none."""
        if npu_device.is_capturing(self._plan.device):
            return "it is part of a graph that the caller is capturing"
        if not all(is_plain(x) for x in args if isinstance(x, Tensor)):
            return "one of its inputs is not plain memory"
        stream = npu_device.module().current_stream(self._plan.device).stream_id
        signature = stream, torch.is_inference_mode_enabled(), *map(_described, args)
        addresses = tuple(
            x.data_ptr() if is_on_npu(x) and self._stays_put(position, x) else None
            for position, x in enumerate(args)
        )
        key = _Key(signature, addresses)
        if capture := self._captures.get(key):
            if not (held := capture.held_outputs()):
                return capture
            if max(held) >= self._plan.returned:
                return "the backward of an earlier call still needs what that call saved"
            # The caller keeps these outputs, so a new capture will hand out copies of them.
            self._kept.update(held)
            self._discard([key])
        return self._why_not_yet(signature) or self._capture(key, args)

    def _stays_put(self, position: int, x: Tensor) -> bool:
        """A guess that only affects speed. One graph may serve many layers, each with a capture."""
        if isinstance(x, torch.nn.Parameter) or position in self._plan.mutated:
            return True
        if self._phase == "backward" and storage_id(x) in _anchors:
            return True
        if position in self._moving:
            return False
        if position not in self._first_places:
            weak = private.StorageWeakRef(x.untyped_storage())
            self._first_places[position] = weak, x.data_ptr()
        storage, address = self._first_places[position]
        if storage.cdata == storage_id(x) and address == x.data_ptr():
            return True
        self._moving.add(position)
        self._discard([key for key in self._captures if key.addresses[position] == address])
        return False

    def _why_not_yet(self, signature: Hashable) -> str | None:
        if signature not in self._seen:
            if len(self._seen) >= _REMEMBERED_SIGNATURES:
                self._seen.clear()
            self._seen.add(signature)
            return "it is captured when the same sizes and numbers come a second time"
        if not all(site.is_settled for site in self._sites):
            return "one of its kernels has not been verified and tuned yet"
        self._discard([key for key, capture in self._captures.items() if capture.is_stale()])
        if self._wasted > _WASTED_CAPTURES + self._replays // _WASTED_CAPTURES:
            return "its parameters, or the inputs that it changes, keep moving in memory"
        signatures = {key.signature for key in self._captures} | {signature}
        if len(signatures) > _MOST_SIGNATURES:
            return f"it has been captured for {_MOST_SIGNATURES} other sets of sizes and numbers"
        if self._captures:
            total = npu_device.module().get_device_properties(self._plan.device).total_memory
            expected = max(capture.bytes for capture in self._captures.values())
            taken = sum(capture.bytes for capture in _extra_captures)
            if taken + expected > _SHARE_OF_MEMORY * total:
                return "another capture would take too much of the device's memory"
        return None

    def _capture(self, key: _Key, args: list[Any]) -> Capture | str:
        moving = [n for n, x in enumerate(args) if is_on_npu(x) and key.addresses[n] is None]
        try:
            with _capturing:
                capture = Capture(self._graph, args, moving, self._plan.device)
        except RuntimeError as error:  # Captured work has not run, so the call can start afresh.
            headline = str(error).strip().partition("\n")[0]
            return self._give_up(f"capturing it failed: {headline}")
        if self._captures:
            _extra_captures.add(capture)
        self._captures[key] = capture
        if self._phase == "forward":
            parameters = [x for x in args if isinstance(x, torch.nn.Parameter)]
            lent = [block.whole for block in capture.blocks]
            _anchors.update(dict.fromkeys(map(storage_id, lent + parameters), capture))
        return capture

    def _discard(self, keys: Collection[_Key]) -> None:
        if keys:
            npu_device.module().synchronize(self._plan.device)  # One of them may still be running.
        for key in keys:
            del self._captures[key]
        self._wasted += len(keys)

    def _give_up(self, obstacle: str) -> str:
        self.reason = self._obstacle = obstacle
        self._discard(list(self._captures))
        warn_once(f"a graph cannot be replayed, so it runs launch by launch: {obstacle}.")
        return obstacle


def _setting_in_the_way(options: Options, sites: _Sites) -> str | None:
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        return "torch_npu refuses to capture under TASK_QUEUE_ENABLE=2; set it to 1"
    if options.verify == "always" and sites:
        return 'verify="always" checks every launch, which a replay cannot'
    return None


def _described(x: Any) -> Hashable:
    if is_on_npu(x):
        return x.shape, x.stride(), x.dtype
    # As text, so that NaN equals itself, and 0.0 differs from -0.0 and from 0.
    return repr(x.tolist() if isinstance(x, Tensor) else x)

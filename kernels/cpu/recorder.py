"""Runs kernel calls at once, or gathers them into native programs to replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lockstep.kernels.cpu import _native


class Recorder:
    """A replay is one native call, unless a collective that only Python can make splits it."""

    def __init__(self, device: _native.Device) -> None:
        self._device = device
        # While recording: the finished segments, and the program that takes the next call.
        self._segments: list[Callable[[], None]] = []
        self._recording: _native.Program | None = None

    @contextmanager
    def program(self) -> Iterator[_native.Program]:
        """The recording, or else a program of one call that runs at once."""
        program = self._recording or _native.Program(self._device)
        yield program
        if program is not self._recording:
            program.run()

    def call_python(self, call: Callable[[], None]) -> None:
        """Run it now, or else between two native segments of each replay."""
        if self._recording is None:
            call()
        else:
            self._segments += [self._recording.run, call]
            self._recording = _native.Program(self._device)

    def record(self, forward: Callable[[], None]) -> Callable[[], None]:
        if self._recording is not None:
            raise RuntimeError("these kernels are already recording")
        self._recording = _native.Program(self._device)
        try:
            forward()
            segments = [*self._segments, self._recording.run]
        finally:
            self._segments, self._recording = [], None

        def replay() -> None:
            for segment in segments:
                segment()

        return replay

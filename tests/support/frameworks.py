"""Mocks of PyTorch and CuPy GPU arrays, backed by the emulator's memory."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from stridec.targets.cuda.loader import Context, call_driver


class MockFramework:
    """Replaces the module `name` in `sys.modules`. Its arrays are on GPU `ordinal`, and it uses one stream."""

    def __init__(self, name, monkeypatch, ordinal=0):
        self.context, framework = Context(ordinal), self
        self.use_new_stream()

        class Array:
            device = nullcontext()

            def __init__(self, memory):
                self.memory, self.shape, self.nbytes = memory, memory.shape, memory.nbytes
                address, is_contiguous = memory.ctypes.data, memory.flags.c_contiguous
                if name == "torch":
                    self.is_cuda, self.dtype = True, f"torch.{memory.dtype}"
                    self.data_ptr, self.is_contiguous, self.detach = (
                        lambda: address,
                        lambda: is_contiguous,
                        lambda: self,
                    )
                    self.new_empty, self.new_zeros = module.empty, module.zeros
                    self.clone = lambda memory_format: framework.create_array(self.get())
                else:
                    self.dtype, self.flags, self.data = (memory.dtype, memory.flags, SimpleNamespace(ptr=address))
                    self.copy = lambda order: framework.create_array(self.get())

            def __getitem__(self, index):
                return Array(self.memory[index])

            def __setitem__(self, index, other):
                self.memory[index] = other.get()

            def get(self):
                with framework.context.activate():
                    call_driver("cuStreamSynchronize", framework.stream)
                return self.memory.copy()

        def current_stream(*_):
            return SimpleNamespace(ptr=self.stream, cuda_stream=self.stream)

        module = SimpleNamespace(
            ndarray=Array,
            cuda=SimpleNamespace(current_stream=current_stream, get_current_stream=current_stream),
            empty=lambda shape, dtype: self.create_array(np.full(shape, 77, dtype)),
            zeros=lambda shape, dtype: self.create_array(np.zeros(shape, dtype)),
            float32="float32",
            contiguous_format=None,
        )
        self._array_class = Array
        monkeypatch.setitem(sys.modules, name, module)

    def use_new_stream(self):
        with self.context.activate():
            self.stream = self.context.create_stream()

    def create_array(self, values):
        with self.context.activate():
            memory = (ctypes.c_char * values.nbytes).from_address(self.context.allocate(values.nbytes))
        array = np.frombuffer(memory, values.dtype).reshape(values.shape)
        array[...] = values
        return self._array_class(array)

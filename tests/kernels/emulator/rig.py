"""Runs PTX on an emulated GPU, through the driver's interface alone."""

import ctypes

import numpy as np

from minitensor_kernels.cuda.driver import Binary
from minitensor_kernels.cuda.emulator import EmulatedDriver
from minitensor_kernels.cuda.emulator.gpu import LaunchConfig

SWITCH_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)


def kernel(body, parameters="x", before="", attributes="", report="", target="sm_80", maps=""):
    """Each parameter is in the register of its name. %t is the thread, %block the block, and %i counts all threads.

    Tensor maps follow the other parameters, and their registers hold their addresses.
    """
    names, maps = parameters.split(), maps.split()
    declarations = [f".param .u64 p_{name}" for name in names] + [f".param .align 64 .b8 p_{x}[128]" for x in maps]
    ptx = f"""
        .version 9.0
        .target {target}
        .address_size 64
        .extern .shared .align 1024 .b8 tile[];
        {before}
        .visible .entry probe({", ".join(declarations)}) {attributes}
        {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>, %t, %block, %i; .reg .b64 %d<8>;
            {" ".join(f".reg .b64 %{name}; ld.param.u64 %{name}, [p_{name}];" for name in names)}
            {" ".join(f".reg .b64 %{x}; mov.b64 %{x}, p_{x}; cvta.param.u64 %{x}, %{x};" for x in maps)}
            mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %i, %ntid.x; mad.lo.u32 %i, %i, %block, %t;
            {body}
            ret;
        }}"""
    return Binary("probe", ptx, b"", report)


class Rig:
    def __init__(self, gpu=None, **options):
        self.gpu = gpu or EmulatedDriver(**options).gpu(0)
        self.stream = self.gpu.create_stream()

    def pinned(self, array):
        address = self.gpu.allocate_pinned(array.nbytes)
        view = np.frombuffer((ctypes.c_char * array.nbytes).from_address(address), array.dtype).reshape(array.shape)
        view[...] = array
        return view

    def upload(self, array):
        address = self.gpu.allocate(array.nbytes)
        self.gpu.copy(address, self.pinned(array).ctypes.data, array.nbytes, "to_device", self.stream)
        return address

    def download(self, address, shape, dtype):
        view = self.pinned(np.zeros(shape, dtype))
        self.gpu.copy(view.ctypes.data, address, view.nbytes, "to_host", self.stream)
        self.synchronize()
        return view.copy()

    def synchronize(self):
        self.gpu.synchronize_stream(self.stream)

    def launch(self, binary, *arguments, grid=1, block=32, shared=0, opt_in=None, context=None, early=False):
        gpu = self.gpu
        function = gpu.load(binary, shared if opt_in is None else opt_in)
        values = [ctypes.create_string_buffer(x) if isinstance(x, bytes) else ctypes.c_int64(x) for x in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid, block = ((size, 1, 1) if isinstance(size, int) else size for size in (grid, block))
        assert SWITCH_CONTEXT(gpu.entries.push_context)(context or gpu.entries.context) == 0
        config = LaunchConfig(grid, block, shared, self.stream, None, early)
        result = LAUNCH(gpu.entries.launch)(ctypes.addressof(config), function, pointers, None)
        assert SWITCH_CONTEXT(gpu.entries.pop_context)(ctypes.byref(ctypes.c_void_p())) == 0
        for value in values:
            ctypes.memset(ctypes.addressof(value), 0, ctypes.sizeof(value))  # the launch has to have made its own copy
        if result:
            raise gpu.explain(result)

    def run(self, binary, *arguments, **options):
        self.launch(binary, *arguments, **options)
        self.synchronize()

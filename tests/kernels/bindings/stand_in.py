"""A libcuda.so.1 that holds its caller to the driver API's documented rules, and passes the work to the emulator.

The library is a few lines of C that forward to Python. It stays loaded, so only a child process may install it. Its
numbers and versions are those of cuda.h and cudaTypedefs.h.
"""

import ctypes
import struct
import subprocess
import tempfile
import threading
import traceback
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_ubyte, c_uint, c_uint64, c_void_p
from functools import partial

from cuda.bindings import driver as cu

from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.driver import CudaError, Im2col, TensorMap
from minitensor_kernels.cuda.emulator import EmulatedDriver
from minitensor_kernels.cuda.emulator.gpu import LaunchConfig
from tests.kernels.emulator.rig import LAUNCH, SWITCH_CONTEXT

SOURCE = """
void *(*find)(const char *name, int version, unsigned long flags);
#define FORWARD(name, version, parameters, ...) \\
    int name parameters { return ((int (*) parameters) find(#name, version, 0))(__VA_ARGS__); }
FORWARD(cuInit, 2000, (unsigned flags), flags)
FORWARD(cuDriverGetVersion, 2020, (int *out), out)
FORWARD(cuDeviceGetCount, 2000, (int *out), out)
FORWARD(cuGetErrorName, 6000, (int result, char **out), result, out)
FORWARD(cuGetErrorString, 6000, (int result, char **out), result, out)
int cuGetProcAddress_v2(const char *name, void **out, int version, unsigned long flags, int *status) {
    *out = __builtin_strcmp(name, "cuGetProcAddress") ? find(name, version, flags) : (void *) cuGetProcAddress_v2;
    if (status) *status = !*out;
    return 0;
}
"""

RESULTS = {
    "INVALID_VALUE": 1,
    "OUT_OF_MEMORY": 2,
    "NOT_INITIALIZED": 3,
    "DEINITIALIZED": 4,
    "STUB_LIBRARY": 34,
    "NO_DEVICE": 100,
    "INVALID_DEVICE": 101,
    "INVALID_IMAGE": 200,
    "INVALID_CONTEXT": 201,
    "NO_BINARY_FOR_GPU": 209,
    "INVALID_HANDLE": 400,
    "ILLEGAL_STATE": 401,
    "NOT_FOUND": 500,
    "NOT_READY": 600,
    "ILLEGAL_ADDRESS": 700,
    "NOT_SUPPORTED": 801,
    "SYSTEM_DRIVER_MISMATCH": 803,
    "STREAM_CAPTURE_UNSUPPORTED": 900,
    "STREAM_CAPTURE_INVALIDATED": 901,
    "UNKNOWN": 999,
}
NAMES = {number: f"CUDA_ERROR_{name}".encode() for name, number in RESULTS.items()}
TEXTS = {number: name.lower().replace("_", " ").encode() for name, number in RESULTS.items()}
PORTABLE, NON_BLOCKING, DISABLE_TIMING, PER_THREAD_STREAM, MAX_DYNAMIC_SHARED = 1, 1, 2, 2, 8
DEFAULT_STREAMS, SHARED_WITHOUT_OPT_IN = (0, 1, 2), 48 << 10
WORD, OUT, OUT_INT = c_uint64, POINTER(c_uint64), POINTER(c_int)
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)
UNSAFE_IN_CAPTURE = {"cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost", "cuEventQuery", "cuEventSynchronize"}
SWIZZLE_128B, UNSIGNED_ITEMSIZES = 3, {0: 1, 1: 2, 2: 4, 4: 8}
PINNED, ON_DEVICE, READ_WRITE = 1, 1, 3
ALLOCATION_PROP = struct.Struct("iiiiQQ")  # type, handle types, location's type and id, Windows' data, flags
ACCESS_DESC = struct.Struct("iii")  # location's type and id, flags


class Refusal(Exception):
    pass


def require(condition, result="INVALID_VALUE"):
    if not condition:
        raise Refusal(result)


def api(since, *parameters, needs="context", fails_with="INVALID_VALUE"):
    """`since` is the version that brought this signature. `needs` is "context", "init" or "nothing"."""

    def mark(method):
        method.rules = since, CFUNCTYPE(c_int, *parameters), needs, fails_with
        return method

    return mark


def fields_at(address, layout):
    require(address)
    return layout.unpack(ctypes.string_at(address, layout.size))


class Capture:
    def __init__(self, mode):
        self.mode, self.thread, self.invalidated = mode, threading.get_ident(), False
        self.nodes = []  # each puts its work on the emulator's stream that it is given

    def forbids_unsafe_calls(self):
        return self.mode == GLOBAL_MODE or (self.mode == THREAD_LOCAL_MODE and self.thread == threading.get_ident())

    def refuse(self):
        self.invalidated = True
        raise Refusal("STREAM_CAPTURE_UNSUPPORTED")


class Contexts(threading.local):
    def __init__(self):
        self.stack = []


class StandIn:
    def __init__(self):
        self.binaries, self._functions_by_name = [], {}
        self.reset()
        for name, method in vars(StandIn).items():
            if hasattr(method, "rules"):
                since, prototype, *rules = method.rules
                self._functions_by_name[name.encode()] = since, prototype(self._guarded(getattr(self, name), *rules))
        self._finder = CFUNCTYPE(c_void_p, c_char_p, c_int, c_uint64)(self._find)
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1", "-xc", "-"]
            subprocess.run(command, input=SOURCE, text=True, check=True)
            library = ctypes.CDLL(f"{folder}/libcuda.so.1")
        c_void_p.in_dll(library, "find").value = ctypes.cast(self._finder, c_void_p).value
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the library calls back until the very end
        binary_of = toolchain.binary_of
        toolchain.binary_of = lambda *key: self.register(binary_of(*key))

    def reset(self, version=13000, init_fails_with=None, all_fail_with=None, granularity=2 << 20, **options):
        """Become another machine. The options are the emulator's. With no granularity, it cannot reserve."""
        self.version, self.init_fails_with, self.all_fail_with = version, init_fails_with, all_fail_with
        emulator = EmulatedDriver(**options)
        self.gpus = [emulator.gpu(index) for index in range(emulator.device_count())]
        self.started, self.contexts, self.retained = False, Contexts(), {}
        self.handles = {}  # handle: (kind, GPU, what it stands for)
        self.granularity, self.reservations = granularity, []
        self.captures = {}  # by stream
        self.mappings = {}  # address: (handle, size)
        self.calls, self.planted = Counter(), {}  # (function, which call of it): the result that it fails with

    def live(self, kind):
        return {handle: value for handle, (found, _, value) in self.handles.items() if found == kind}

    def register(self, binary):
        """The emulator runs PTX, so it has to know which a cubin came from."""
        self.binaries.append(binary)
        return binary

    def _find(self, name, version, flags):
        since, function = self._functions_by_name.get(name, (0, None))
        if version >= since and not flags & PER_THREAD_STREAM:
            return ctypes.cast(function, c_void_p).value
        return None

    def _guarded(self, method, needs, fails_with):
        def call(*arguments):
            try:
                require(not self.all_fail_with or method.__name__.startswith("cuGetError"), self.all_fail_with)
                require(self.started or needs == "nothing", "NOT_INITIALIZED")
                require(self.contexts.stack or needs != "context", "INVALID_CONTEXT")
                self.calls[method.__name__] += 1
                planted = self.planted.get((method.__name__, self.calls[method.__name__]))
                require(not planted, planted)
                for capture in self.captures.values():
                    if method.__name__ in UNSAFE_IN_CAPTURE and capture.forbids_unsafe_calls():
                        capture.refuse()
                method(*arguments)
            except Refusal as refusal:
                return RESULTS[refusal.args[0]]
            except CudaError:
                return RESULTS[fails_with]
            except Exception:  # ctypes would make a success of it
                traceback.print_exc()
                return RESULTS["UNKNOWN"]
            return 0

        return call

    @property
    def gpu(self):
        return self.retained[self.contexts.stack[-1]]

    def _device(self, device):
        require(0 <= device < len(self.gpus), "INVALID_DEVICE")
        return self.gpus[device]

    def _make(self, out, kind, value):
        out[0] = (1 << 40) + len(self.handles)  # too wide to survive a trip through 32 bits
        self.handles[out[0]] = kind, self.gpu, value

    def _take(self, handle, kind, of_any_gpu=False):
        if kind == "stream" and handle in self.captures:  # what may be captured goes through `_enqueue`
            self.captures[handle].refuse()
        if kind == "stream" and handle in DEFAULT_STREAMS:
            return handle
        found, gpu, value = self.handles.get(handle, (None, None, None))
        require(found == kind and (of_any_gpu or gpu is self.gpu), "INVALID_HANDLE")
        return value

    def _enqueue(self, stream, node):
        if capture := self.captures.get(stream):
            require(not capture.invalidated, "STREAM_CAPTURE_INVALIDATED")
            capture.nodes.append(node)
        else:
            node(self._take(stream, "stream"))

    # The driver and its devices

    @api(2000, c_uint, needs="nothing")
    def cuInit(self, flags):
        require(flags == 0)
        require(not self.init_fails_with, self.init_fails_with)
        self.started = True

    @api(2020, OUT_INT, needs="nothing")
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @api(6000, c_int, POINTER(c_char_p), needs="nothing")
    def cuGetErrorName(self, result, out):
        out[0] = NAMES.get(result)
        require(result in NAMES)

    @api(6000, c_int, POINTER(c_char_p), needs="nothing")
    def cuGetErrorString(self, result, out):
        out[0] = TEXTS.get(result)
        require(result in TEXTS)

    @api(2000, OUT_INT, needs="init")
    def cuDeviceGetCount(self, out):
        out[0] = len(self.gpus)

    @api(2000, OUT_INT, c_int, needs="init")
    def cuDeviceGet(self, out, ordinal):
        self._device(ordinal)
        out[0] = ordinal

    @api(2000, WORD, c_int, c_int, needs="init")
    def cuDeviceGetName(self, out, length, device):
        name = self._device(device).properties.name.encode()[: length - 1] + b"\0"
        ctypes.memmove(out, name.ljust(length, b"\xff"), length)

    @api(3020, OUT, c_int, needs="init")
    def cuDeviceTotalMem(self, out, device):
        out[0] = self._device(device).properties.total_memory

    @api(2000, OUT_INT, c_int, c_int, needs="init")
    def cuDeviceGetAttribute(self, out, attribute, device):
        fields = {16: "multi_processor_count", 75: "major", 76: "minor", 97: "shared_memory_per_block_optin"}
        properties = self._device(device).properties
        out[0] = bool(self.granularity) if attribute == 102 else getattr(properties, fields[attribute])

    # Contexts

    @api(7000, OUT, c_int, needs="init")
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = (1 << 41) + device
        self.retained[out[0]] = self._device(device)

    @api(4000, WORD, needs="init")
    def cuCtxPushCurrent(self, context):
        require(context in self.retained, "INVALID_CONTEXT")
        self.contexts.stack.append(context)

    @api(4000, OUT)
    def cuCtxPopCurrent(self, out):
        out[0] = self.contexts.stack.pop()

    @api(12050, WORD, WORD)
    def cuCtxRecordEvent(self, context, event):
        require(context == self.contexts.stack[-1], "INVALID_CONTEXT")
        require(not self.captures, "STREAM_CAPTURE_UNSUPPORTED")
        self.gpu.record_all_streams(self._take(event, "event"))

    # Memory

    @api(3020, OUT, OUT)
    def cuMemGetInfo(self, free, total):
        free[0], total[0] = self._free_bytes(), self.gpu.properties.total_memory

    @api(3020, OUT, WORD)
    def cuMemAlloc(self, out, size):
        require(address := self.gpu.allocate(size), "OUT_OF_MEMORY")
        out[0] = address

    @api(3020, WORD)
    def cuMemFree(self, address):
        self.gpu.free(address)

    @api(2020, OUT, WORD, c_uint)
    def cuMemHostAlloc(self, out, size, flags):
        require(flags == PORTABLE)  # the only kind that the emulator has
        require(size <= self.gpu.properties.total_memory, "OUT_OF_MEMORY")
        out[0] = self.gpu.allocate_pinned(size)

    @api(2000, WORD)
    def cuMemFreeHost(self, address):
        self.gpu.free_pinned(address)

    @api(3020, WORD, WORD, WORD, WORD)
    def cuMemcpyHtoDAsync(self, destination, source, size, stream):
        self.gpu.copy(destination, source, size, "to_device", self._take(stream, "stream"))

    @api(3020, WORD, WORD, WORD, WORD)
    def cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.gpu.copy(destination, source, size, "to_host", self._take(stream, "stream"))

    @api(4000, WORD, WORD, WORD, WORD)
    def cuMemcpyAsync(self, destination, source, size, stream):
        self._enqueue(stream, partial(self.gpu.copy, destination, source, size, "within"))

    @api(3020, WORD, c_ubyte, WORD, WORD)
    def cuMemsetD8Async(self, address, byte, size, stream):
        require(byte == 0)
        self._enqueue(stream, partial(self.gpu.clear, address, size))

    # Virtual memory. The emulator commits a range once it is accessible, and only from a reservation's start on.

    def _free_bytes(self):
        held = self.live("memory") | dict(self.mappings.values())
        created = sum(size for handle, size in held.items() if self.handles[handle][1] is self.gpu)
        committed = sum(reservation.committed for gpu, reservation in self.reservations if gpu is self.gpu)
        return self.gpu.memory_info()[0] + committed - created

    def _check_kind(self, pointer):
        require(self.granularity, "NOT_SUPPORTED")
        require(fields_at(pointer, ALLOCATION_PROP) == (PINNED, 0, ON_DEVICE, self.gpus.index(self.gpu), 0, 0))

    def _reservation(self, address, size):
        require(size and address % self.granularity == size % self.granularity == 0)
        for gpu, reservation in self.reservations:
            if gpu is self.gpu and 0 <= address - reservation.address <= reservation.size - size:
                return reservation
        raise Refusal("INVALID_VALUE")

    @api(10020, OUT, WORD, c_int)
    def cuMemGetAllocationGranularity(self, out, kind, option):
        self._check_kind(kind)
        require(option in (0, 1))
        out[0] = self.granularity

    @api(10020, OUT, WORD, WORD, WORD, WORD)
    def cuMemAddressReserve(self, out, size, alignment, hint, flags):
        require(self.granularity, "NOT_SUPPORTED")
        require(size % self.granularity == alignment & alignment - 1 == hint == flags == 0)
        reservation = self.gpu.reserve(size)
        self.reservations.append((self.gpu, reservation))
        out[0] = reservation.address

    @api(10020, OUT, WORD, WORD, WORD)
    def cuMemCreate(self, out, size, kind, flags):
        self._check_kind(kind)
        require(size and size % self.granularity == flags == 0)
        require(size <= self._free_bytes(), "OUT_OF_MEMORY")
        self._make(out, "memory", size)

    @api(10020, WORD)
    def cuMemRelease(self, handle):
        self._take(handle, "memory")
        self.handles[handle] = None, self.gpu, None

    @api(10020, WORD, WORD, WORD, WORD, WORD)
    def cuMemMap(self, address, size, offset, handle, flags):
        self._reservation(address, size)
        require(size == self._take(handle, "memory") and offset == flags == 0)
        require(not any(-size < address - start < length for start, (_, length) in self.mappings.items()))
        self.mappings[address] = handle, size

    @api(10020, WORD, WORD, WORD, WORD)
    def cuMemSetAccess(self, address, size, access, count):
        reservation, end = self._reservation(address, size), address + size
        require(count == 1 and fields_at(access, ACCESS_DESC) == (ON_DEVICE, self.gpus.index(self.gpu), READ_WRITE))
        require(address <= reservation.address + reservation.committed)
        while address != end:
            require(address in self.mappings)
            address += self.mappings[address][1]
        assert reservation.commit(end - reservation.address)

    @api(10020, WORD, WORD)
    def cuMemUnmap(self, address, size):
        reservation = self._reservation(address, size)
        require(address in self.mappings and self.mappings[address][1] == size)
        reservation.trim(address - reservation.address)
        del self.mappings[address]

    # Streams and events

    @api(2000, OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        require(flags == NON_BLOCKING)  # the only kind that the emulator has
        self._make(out, "stream", self.gpu.create_stream())

    @api(2000, WORD, fails_with="ILLEGAL_ADDRESS")
    def cuStreamSynchronize(self, stream):
        self.gpu.synchronize_stream(self._take(stream, "stream"))

    @api(3020, WORD, WORD, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        require(flags == 0)
        self.gpu.wait_event(self._take(stream, "stream"), self._take(event, "event", of_any_gpu=True))

    @api(2000, OUT, c_uint)
    def cuEventCreate(self, out, flags):
        require(flags in (0, DISABLE_TIMING))
        self._make(out, "event", self.gpu.create_event(timing=not flags))

    @api(4000, WORD)
    def cuEventDestroy(self, event):
        self.gpu.destroy_event(self._take(event, "event", of_any_gpu=True))
        self.handles[event] = None, None, None

    @api(2000, WORD, WORD)
    def cuEventRecord(self, event, stream):
        self.gpu.record_event(self._take(event, "event"), self._take(stream, "stream"))

    @api(2000, WORD)
    def cuEventQuery(self, event):
        require(self.gpu.query_event(self._take(event, "event", of_any_gpu=True)), "NOT_READY")

    @api(2000, WORD, fails_with="ILLEGAL_ADDRESS")
    def cuEventSynchronize(self, event):
        self.gpu.synchronize_event(self._take(event, "event", of_any_gpu=True))

    @api(2000, POINTER(c_float), WORD, WORD, fails_with="INVALID_HANDLE")
    def cuEventElapsedTime(self, out, start, end):
        out[0] = self.gpu.elapsed_milliseconds(self._take(start, "event"), self._take(end, "event"))

    # Kernels

    @api(2000, OUT, WORD, fails_with="NO_BINARY_FOR_GPU")
    def cuModuleLoadData(self, out, image):
        require(ctypes.string_at(image, 4) == b"\x7fELF", "INVALID_IMAGE")
        (sections_start,) = struct.unpack("Q", ctypes.string_at(image + 40, 8))
        content = ctypes.string_at(image, sections_start)
        binary = next(binary for binary in self.binaries if binary.cubin.startswith(content))
        self._make(out, "module", {"binary": binary, "loaded": self.gpu.load(binary, SHARED_WITHOUT_OPT_IN)})

    @api(2000, OUT, WORD, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        kernel = self._take(module, "module")
        require(name.decode() == kernel["binary"].name, "NOT_FOUND")
        self._make(out, "function", kernel)

    @api(9000, WORD, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == MAX_DYNAMIC_SHARED)
        kernel = self._take(function, "function")
        kernel["loaded"] = self.gpu.load(kernel["binary"], value)

    def _encode(self, out, dtype, rank, address, sizes, strides, box, walk, interleave, swizzle, promotion, fill):
        require(interleave == fill == 0 and swizzle in (0, SWIZZLE_128B) and 0 <= promotion <= 3)
        extents = tuple(sizes[:rank]), tuple(strides[: rank - 1])
        layout = TensorMap(UNSIGNED_ITEMSIZES[dtype], *extents, tuple(box), swizzle == SWIZZLE_128B, walk)
        ctypes.memmove(out, self.gpu.encode_tensor_map(layout, address), 128)

    @api(12000, WORD, c_int, c_uint, WORD, OUT, OUT, OUT_INT, OUT_INT, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, address, sizes, strides, box, steps, *options):
        require(steps[:rank] == [1] * rank)  # the only ones that the emulator has
        self._encode(out, dtype, rank, address, sizes, strides, box[:rank], None, *options)

    @api(12000, WORD, c_int, c_uint, WORD, OUT, OUT, OUT_INT, OUT_INT, c_uint, c_uint, OUT_INT, *[c_int] * 4)
    def cuTensorMapEncodeIm2col(self, out, dtype, rank, address, sizes, strides, lower, upper, *rest):
        channels, pixels, steps, *options = rest
        require(rank == 4 and steps[0] == steps[3] == 1)
        walk = Im2col(tuple(lower[:2]), tuple(upper[:2]), tuple(steps[1:3]))
        self._encode(out, dtype, rank, address, sizes, strides, (channels, pixels), walk, *options)

    @api(12000, WORD, WORD)
    def cuTensorMapReplaceAddress(self, tensor_map, address):
        require(CFUNCTYPE(c_int, WORD, WORD)(self.gpu.entries.replace_address)(tensor_map, address) == 0)

    @api(11060, WORD, WORD, WORD, WORD)
    def cuLaunchKernelEx(self, address, function, parameters, extra):
        given = cu.CUlaunchConfig(address)  # as NVIDIA's own bindings read it
        require(given.numAttrs <= 1)
        if given.numAttrs:
            attribute = cu.CUlaunchAttribute(LaunchConfig.from_address(address).attributes)
            require(attribute.id == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            require(attribute.value.programmaticStreamSerializationAllowed == 1)
        sizes = (given.gridDimX, given.gridDimY, given.gridDimZ), (given.blockDimX, given.blockDimY, given.blockDimZ)
        config = LaunchConfig(*sizes, given.sharedMemBytes, None, None, given.numAttrs)
        loaded, entries = self._take(function, "function")["loaded"], self.gpu.entries
        lengths = self.gpu._functions[loaded].program.description.parameters[1::2]
        require(parameters or not lengths)
        sources = (WORD * len(lengths)).from_address(parameters)
        values = [ctypes.create_string_buffer(data) for data in map(ctypes.string_at, sources, lengths)]

        def launch(stream):
            pointers = (WORD * len(values))(*map(ctypes.addressof, values))
            SWITCH_CONTEXT(entries.push_context)(entries.context)
            config.stream = stream
            result = LAUNCH(entries.launch)(ctypes.addressof(config), loaded, pointers, extra)
            SWITCH_CONTEXT(entries.pop_context)(ctypes.byref(WORD()))
            require(result == 0)

        self._enqueue(int(given.hStream), launch)

    # Graphs

    @api(10010, WORD, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        require(stream not in self.captures, "ILLEGAL_STATE")
        require(self._take(stream, "stream") not in (0, 1), "STREAM_CAPTURE_UNSUPPORTED")
        require(mode in (GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE))
        self.captures[stream] = Capture(mode)

    @api(10000, WORD, OUT)
    def cuStreamEndCapture(self, stream, out):
        require(stream in self.captures, "ILLEGAL_STATE")
        capture, out[0] = self.captures.pop(stream), 0
        require(not capture.invalidated, "STREAM_CAPTURE_INVALIDATED")
        self._make(out, "graph", capture.nodes)

    @api(11040, OUT, WORD, WORD)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        require(flags == 0)
        nodes, stream = self._take(graph, "graph"), self.gpu.create_stream()
        self._make(out, "executable", self.gpu.capture(stream, lambda: [node(stream) for node in nodes]))

    @api(10000, WORD)
    def cuGraphDestroy(self, graph):
        self._take(graph, "graph")
        self.handles[graph] = None, None, None

    @api(10000, WORD, WORD)
    def cuGraphLaunch(self, executable, stream):
        self.gpu.launch_graph(self._take(executable, "executable"), self._take(stream, "stream"))

    @api(10000, WORD)
    def cuGraphExecDestroy(self, executable):
        self.gpu.destroy_graph(self._take(executable, "executable"))
        self.handles[executable] = None, None, None

"""A fake CUDA device. TensorRT builds real plans, and ONNX Runtime runs their source graphs."""

import hashlib
import importlib
import json
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from edge.engine import cuda, plan_cache
from edge.engine.onnx_engine import create_onnx_session
from edge.engine.tensorrt_loader import load_tensorrt
from testkit.artifact_cache import get_or_create_artifact

SUCCESS, ILLEGAL_ADDRESS, CAPTURE_INVALIDATED = 0, 700, 901
# A TensorRT-RTX 1.7 plan has an architecture bit mask at this offset. Bit 0 is Turing.
ARCHITECTURE_BYTE_OFFSET = 32
ACTIVATION_BYTES_PER_IMAGE = 1000


class CudaError(Exception):
    pass


class Context:
    """A context that detaches in its destructor, as PyCUDA's does."""

    def __init__(self, device):
        self._device = device
        device.context_count += 1

    def push(self):
        self._device.adjust_context_depth(1)

    def __del__(self):
        self._device.record_detach()


class Stream:
    """A stream that defers operations until synchronize(), to expose premature buffer reuse."""

    def __init__(self, device):
        self._device, self.handle = device, len(device.streams)
        self.pending_operations, self.is_capturing = [], False
        device.streams.append(self)

    def synchronize(self):
        if self.is_capturing:
            raise CudaError("the stream is capturing")
        device = self._device
        busy_stream_count = sum(bool(stream.pending_operations) for stream in device.streams)
        device.max_in_flight = max(device.max_in_flight, busy_stream_count)
        while self.pending_operations:
            self.pending_operations.pop(0)()


class KernelCache:
    """A kernel cache that rejects kernels from another driver version."""

    def __init__(self, device):
        self._device, self.is_filled = device, False

    def serialize(self):
        return b"kernels for " + self._device.driver_version

    def deserialize(self, serialized):
        self.is_filled = serialized == self.serialize()
        return self.is_filled


class RuntimeConfig:
    def __init__(self, kernels):
        trt, _ = load_tensorrt()
        self.create_runtime_cache, self.set_runtime_cache = lambda: kernels, id
        self.allocation_strategy = trt.ExecutionContextAllocationStrategy.STATIC
        self.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.LAZY
        )

    def set_execution_context_allocation_strategy(self, strategy):
        self.allocation_strategy = strategy


class Engine:
    """`profiles` holds the min, opt and max input shapes that the real builder was given."""

    def __init__(self, device, network, profiles):
        self.device, self.network, self._kernels = device, network, KernelCache(device)
        self._shapes = {
            tensor.name: tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
            for tensor in (*network.get_inputs(), *network.get_outputs())
        }
        self.is_dynamic = self._shapes["pictures"][0] == -1
        self._profiles = profiles or [[self._shapes["pictures"]] * 3]
        self.num_optimization_profiles = len(self._profiles)

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def get_tensor_profile_shape(self, name, profile_index):
        assert name == "pictures"
        return self._profiles[profile_index]

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return ACTIVATION_BYTES_PER_IMAGE * self._profiles[profile_index][2][0]

    def create_runtime_config(self):
        return RuntimeConfig(self._kernels)

    def create_execution_context(self, options):
        """`options` is an allocation strategy or a RuntimeConfig."""
        if not self._kernels.is_filled:
            self.device.compilation_count += 1
            self._kernels.is_filled = True
        specialization = getattr(options, "dynamic_shapes_kernel_specialization_strategy", None)
        is_lazy = specialization is not None and specialization.name != "EAGER"
        if getattr(options, "allocation_strategy", options).name != "USER_MANAGED":
            self.device.allocate_memory(self.get_device_memory_size_for_profile_v2(-1))
        return ExecutionContext(self, uses_fallback_kernels=self.is_dynamic and is_lazy)


class ExecutionContext:
    def __init__(self, engine, uses_fallback_kernels):
        self._engine, self._device = engine, engine.device
        self._uses_fallback_kernels = uses_fallback_kernels
        self._addresses, self._activation_address, self._profile_index = {}, None, 0
        self._batch_size = engine.get_tensor_shape("pictures")[0]

    def set_optimization_profile_async(self, profile_index, _stream_handle):
        self._profile_index = profile_index
        self._batch_size = self._engine.get_tensor_shape("pictures")[0]
        return profile_index < self._engine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        min_shape, _, max_shape = self._engine.get_tensor_profile_shape(name, self._profile_index)
        if not np.array_equal(np.clip(shape, min_shape, max_shape), shape):
            return self._device.log_error(f"{shape} is outside profile {self._profile_index}")
        self._batch_size = shape[0]
        return True

    def get_tensor_shape(self, name):
        return (self._batch_size, *self._engine.get_tensor_shape(name)[1:])

    def set_device_memory(self, address, byte_count):
        assert byte_count <= len(self._device.memory[address])
        self._activation_address = address

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, handle):
        device, stream = self._device, self._device.streams[handle]
        device.require_context()
        if device.enqueue_error:
            return device.log_error(device.enqueue_error)
        if self._batch_size == -1:
            return device.log_error("the input shape is not set")
        required_bytes = self._engine.get_device_memory_size_for_profile_v2(self._profile_index)
        if len(device.memory.get(self._activation_address, b"")) < required_bytes:
            return device.log_error("the context has too little device memory")
        if stream.is_capturing and device.capture_failure_stage == "enqueue":
            return device.log_error("operation not permitted when stream is capturing")
        device.captured_fallback_kernels |= stream.is_capturing and self._uses_fallback_kernels
        stream.pending_operations.append(self._execute)
        return True

    def _execute(self):
        memory = {name: self._device.memory[address] for name, address in self._addresses.items()}
        images = np.ndarray(self.get_tensor_shape("pictures"), np.uint8, memory["pictures"])
        self._device.executed_batch_sizes.append(self._batch_size)
        candidates = self._engine.network.run(None, {"pictures": images})[0]
        memory["candidates"][:] = candidates.tobytes()


class FakeCudaDevice:
    def __init__(self, integrated, source_directory):
        self.integrated, self.sm_count, self.capability = integrated, 8, (8, 7)
        self.driver_version = b"580"
        self.memory, self.streams, self.graphs = {}, [], {}
        self.max_in_flight = self.build_count = self.compilation_count = self.graph_launch_count = 0
        self.context_count = self.detach_count = 0
        self.executed_batch_sizes, self.captured_fallback_kernels = [], False
        self.is_broken, self.enqueue_error, self.capture_failure_stage = False, None, None
        # The directory is shared, so that a plan built in one process runs in another.
        self._source_directory = source_directory
        self._last_address, self._thread_state = 0, threading.local()

    def require_context(self):
        if not getattr(self._thread_state, "depth", 0):
            raise CudaError("no context is current in this thread")

    def adjust_context_depth(self, increment):
        self._thread_state.depth = getattr(self._thread_state, "depth", 0) + increment

    def record_detach(self):
        self.detach_count += 1

    def log_error(self, text):
        trt, logger = load_tensorrt()
        logger.log(trt.ILogger.ERROR, text)
        return False

    def allocate_memory(self, byte_count):
        self.require_context()
        device = self
        self._last_address += 1

        class Allocation(bytearray):
            address = self._last_address

            def __int__(self):
                return self.address

            get_device_pointer = __int__

            def free(self):
                device.require_context()
                del device.memory[self.address]

        self.memory[self._last_address] = allocation = Allocation(byte_count)
        return allocation

    def create_pycuda_module(self):
        def copy_async(target, source, stream):
            stream.pending_operations.append(
                lambda: np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
            )

        def allocate_pinned(shape, dtype, mem_flags=0):
            return np.ndarray(
                shape, dtype, self.allocate_memory(np.prod(shape) * np.dtype(dtype).itemsize)
            )

        device = SimpleNamespace(
            name=lambda: "fake CUDA device",
            compute_capability=lambda: self.capability,
            get_attribute=lambda name: getattr(self, name),
            retain_primary_context=lambda: Context(self),
        )
        return SimpleNamespace(
            Error=CudaError,
            init=lambda: None,
            get_driver_version=lambda: 13000,
            Device=lambda _: device,
            device_attribute=SimpleNamespace(
                MULTIPROCESSOR_COUNT="sm_count", INTEGRATED="integrated"
            ),
            host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
            Context=SimpleNamespace(pop=lambda: self.adjust_context_depth(-1)),
            Stream=lambda: Stream(self),
            pagelocked_zeros=allocate_pinned,
            mem_alloc=self.allocate_memory,
            memcpy_htod_async=copy_async,
            memcpy_dtoh_async=copy_async,
        )

    def create_bindings_module(self):
        def begin_capture(handle, _mode):
            if self.capture_failure_stage == "begin":
                raise RuntimeError('Function "cuStreamBeginCapture_v2" not found')
            self.streams[handle].is_capturing = True
            return (SUCCESS,)

        def end_capture(handle):
            stream = self.streams[handle]
            captured, stream.pending_operations, stream.is_capturing = (
                stream.pending_operations,
                [],
                False,
            )
            if self.capture_failure_stage in ("enqueue", "end"):
                return CAPTURE_INVALIDATED, None
            return SUCCESS, captured

        def instantiate_graph(captured, _flags):
            if self.capture_failure_stage == "instantiate":
                return CAPTURE_INVALIDATED, None
            self.graphs[id(captured)] = captured
            return SUCCESS, id(captured)

        def destroy_graph(graph):
            del self.graphs[graph]
            return (ILLEGAL_ADDRESS if self.is_broken else SUCCESS,)

        def launch_graph(graph, handle):
            self.require_context()
            self.graph_launch_count += 1
            self.streams[handle].pending_operations += self.graphs[graph]
            return (ILLEGAL_ADDRESS if self.is_broken else SUCCESS,)

        return SimpleNamespace(
            CUresult=SimpleNamespace(CUDA_SUCCESS=SUCCESS),
            CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1),
            cuStreamBeginCapture=begin_capture,
            cuStreamEndCapture=end_capture,
            cuGraphInstantiate=instantiate_graph,
            cuGraphDestroy=lambda graph: (SUCCESS,),
            cuGraphExecDestroy=destroy_graph,
            cuGraphLaunch=launch_graph,
        )

    def get_source_path(self, plan):
        return self._source_directory / f"{hashlib.sha256(plan).hexdigest()}.onnx"

    def deserialize_engine(self, plan):
        if not self.get_source_path(plan).exists():
            return None
        if (
            self.capability == plan_cache.TURING_COMPUTE_CAPABILITY
            and not plan[ARCHITECTURE_BYTE_OFFSET] & 1
        ):
            self.log_error("the engine was not built for compute capability 7.5")
            return None
        profiles = json.loads(self.get_source_path(plan).with_suffix(".json").read_text())
        return Engine(self, create_onnx_session(self.get_source_path(plan).read_bytes()), profiles)


def install_fake_cuda(monkeypatch, source_directory, integrated=False):
    """Replace PyCUDA, cuda-bindings and TensorRT's runtime with a fake device, and return it."""
    device, build_plan = (
        FakeCudaDevice(integrated, source_directory),
        plan_cache._build_serialized_plan,
    )
    config_class, current_build = load_tensorrt()[0].IBuilderConfig, threading.local()
    add_profile = config_class.add_optimization_profile
    build_network = load_tensorrt()[0].Builder.build_serialized_network

    def build_network_once(builder, network, config):
        """Run the real builder once per test run for each graph and builder configuration."""
        key = (
            hashlib.sha256(current_build.graph).hexdigest(),
            current_build.profiles,
            config.flags,
            config.get_memory_pool_limit(load_tensorrt()[0].MemoryPoolType.WORKSPACE),
            getattr(config, "num_compute_capabilities", 0),
        )
        return get_or_create_artifact(key, lambda: build_network(builder, network, config))

    def add_and_record_profile(config, profile):
        current_build.profiles.append([tuple(shape) for shape in profile.get_shape("pictures")])
        return add_profile(config, profile)

    def build_and_record_plan(graph, *arguments, **options):
        current_build.graph, current_build.profiles = graph, []
        plan = build_plan(graph, *arguments, **options)
        device.get_source_path(plan).with_suffix(".json").write_text(
            json.dumps(current_build.profiles)
        )
        device.get_source_path(plan).write_bytes(graph)
        device.build_count += 1
        return plan

    with suppress(ImportError):  # torch imports it, and it links against the real bindings
        importlib.import_module("cuda.bindings.runtime")
    runtime = SimpleNamespace(deserialize_cuda_engine=device.deserialize_engine)
    monkeypatch.setitem(sys.modules, "pycuda.driver", device.create_pycuda_module())
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", device.create_bindings_module())
    monkeypatch.setattr(config_class, "add_optimization_profile", add_and_record_profile)
    monkeypatch.setattr(load_tensorrt()[0].Builder, "build_serialized_network", build_network_once)
    monkeypatch.setattr(plan_cache, "_build_serialized_plan", build_and_record_plan)
    monkeypatch.setattr(load_tensorrt()[0], "Runtime", lambda _logger: runtime)
    cuda.get_primary_context.cache_clear()
    return device


def create_fake_cuda_site(directory, *extra_lines):
    """Create a PYTHONPATH directory whose sitecustomize installs the fake device in a process."""
    lines = [
        "import pathlib, pytest",
        "from edge.bundle import detector",
        "from testkit import fake_cuda",
        "detector.has_gpu = lambda: True",
        "directory = pathlib.Path(__file__).parent",
        f"device = fake_cuda.{install_fake_cuda.__name__}(pytest.MonkeyPatch(), directory)",
        *extra_lines,
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "sitecustomize.py").write_text("\n".join(lines) + "\n")
    return directory

// Launches compiled kernels in a few microseconds. Python prepares a launch once for a shape; a
// call only fills in the pointers.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "driver.h"
#include "signature.h"

namespace py = pybind11;

namespace {

using Address = uintptr_t;

constexpr size_t kMaxArgumentBytes = 1024, kMaxTensorMaps = 8, kMaxIntegers = 16;

Handle handle(Address address) { return reinterpret_cast<Handle>(address); }

// A field of the struct that each call takes from one of its tensors, so that one launcher serves
// many sizes. It is a 64-bit stride, or else the int `size * factor + addend`.
struct Fill {
  size_t tensor;
  int axis;
  size_t offset;
  bool is_stride;
  int factor, addend;
};

// A kernel's argument struct without its pointers, and where each of those goes.
struct Packed {
  Packed(std::string bytes, std::vector<size_t> offsets, std::vector<Fill> fills)
      : bytes(bytes), offsets(offsets), fills(fills) {
    if (bytes.size() > kMaxArgumentBytes) throw std::length_error("the struct is too large");
    for (size_t offset : offsets) {
      if (offset + sizeof(Address) > bytes.size()) throw std::out_of_range("no such pointer");
    }
    for (const Fill& fill : fills) {
      const size_t end = fill.offset + (fill.is_stride ? sizeof(int64_t) : sizeof(int));
      if (fill.tensor >= offsets.size() || end > bytes.size()) throw std::out_of_range("no field");
    }
  }

  std::string bytes;
  std::vector<size_t> offsets;
  std::vector<Fill> fills;
};

// The whole struct. Each call has its own, so that threads can share a launcher.
struct Arguments {
  explicit Arguments(const Packed& packed) {
    std::memcpy(bytes, packed.bytes.data(), packed.bytes.size());
  }

  template <class Value>
  void set(size_t offset, Value value) {
    std::memcpy(bytes + offset, &value, sizeof value);
  }

  void fill(const Fill& field, const TensorView& view) {
    if (field.axis >= view.dimensions) throw std::out_of_range("the tensor has too few axes");
    const int64_t size = view.sizes[field.axis];
    if (field.is_stride) return set<int64_t>(field.offset, size > 1 ? view.strides[field.axis] : 0);
    set<int>(field.offset, size * field.factor + field.addend);
  }

  Handle pointer(size_t offset) const { return get<Handle>(offset); }

  template <class Value>
  Value get(size_t offset) const {
    Value found;
    std::memcpy(&found, bytes + offset, sizeof found);
    return found;
  }

  alignas(16) char bytes[kMaxArgumentBytes];
};

// A tensor map embeds its tensor's address, so it is encoded at each call.
struct TensorMap {
  struct alignas(64) Encoded {
    char opaque[128];
  };

  void encode(const Driver& driver, const Arguments& arguments, Encoded& encoded) const {
    constexpr int kL2Promotion128 = 2;
    constexpr uint32_t kUnitSteps[] = {1, 1, 1, 1};
    const int unsigned_type = element_bytes / 2;  // the driver numbers them 0, 1, 2 and 4
    const uint32_t box[] = {width_bytes / element_bytes, rows, 1, 1};
    const int swizzle = width_bytes == 128 ? 3 : width_bytes / 32;
    auto sizes = this->sizes;
    auto stride_bytes = this->stride_bytes;
    if (filled_axis) {
      sizes[filled_axis] = arguments.get<int>(size_offset);
      const auto strides = arguments.get<std::array<int64_t, 3>>(strides_offset);
      for (int i = 0; i < 3; ++i) stride_bytes[i] = element_bytes * strides[2 - i];
    }
    driver.encode_tensor_map(&encoded, unsigned_type, 4, arguments.pointer(pointer_offset),
                             sizes.data(), stride_bytes.data(), box, kUnitSteps, 0, swizzle,
                             kL2Promotion128, 0);
  }

  // Makes it take one size, and all the strides, from the fields that each call fills in.
  void follow(int axis, size_t size_field, size_t strides_field) {
    if (axis < 1 || axis > 3) throw std::out_of_range("no such axis");
    filled_axis = axis, size_offset = size_field, strides_offset = strides_field;
  }

  size_t pointer_offset;
  uint32_t element_bytes;
  std::array<uint64_t, 4> sizes;  // innermost first
  std::array<uint64_t, 3> stride_bytes;
  uint32_t rows, width_bytes;
  int filled_axis = 0;
  size_t size_offset = 0, strides_offset = 0;
};

struct Launch {
  void run(const Driver& driver, Arguments& arguments, Handle stream) {
    if (tensor_maps.size() > kMaxTensorMaps || integers.size() > kMaxIntegers)
      throw std::length_error("the launch has too many parameters");
    TensorMap::Encoded encoded[kMaxTensorMaps];
    void* parameters[1 + kMaxTensorMaps + kMaxIntegers] = {arguments.bytes};
    void** next = parameters + 1;
    for (size_t i = 0; i < tensor_maps.size(); ++i) {
      tensor_maps[i].encode(driver, arguments, encoded[i]);
      *next++ = &encoded[i];
    }
    for (int& integer : integers) *next++ = &integer;

    if (driver.hip) {
      if (cluster > 1) throw std::runtime_error("AMD GPUs have no clusters");
      driver.launch_hip(handle(function), grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes,
                        stream, parameters, nullptr);
      return;
    }
    constexpr int kClusterDimension = 4, kProgrammaticSerialization = 6;
    LaunchAttribute attributes[2];
    unsigned count = 0;
    if (cluster > 1) attributes[count++] = {kClusterDimension, {cluster, 1, 1}};
    if (overlap) attributes[count++] = {kProgrammaticSerialization, {1}};
    const LaunchConfig config{
        {grid[0], grid[1], grid[2]}, {threads, 1, 1}, shared_bytes, stream, attributes, count};
    driver.launch_cuda(&config, handle(function), parameters, nullptr);
  }

  Address function;
  std::array<unsigned, 3> grid;
  unsigned threads, shared_bytes;
  std::vector<TensorMap> tensor_maps;
  std::vector<int> integers;
  unsigned cluster;
  bool overlap;
};

struct GpuLauncher {
  void run(Arguments& arguments, Address stream) {
    Driver::Scope scope(*driver);
    for (Launch& launch : launches) launch.run(*driver, arguments, handle(stream));
  }

  std::shared_ptr<Driver> driver;
  std::vector<Launch> launches;
  Packed packed;
};

struct CpuLauncher {
  void run(Arguments& arguments, Address /*stream*/) {
    py::gil_scoped_release unlocked;
    for (auto [function, threads] : launches)
      reinterpret_cast<void (*)(const void*, int)>(function)(arguments.bytes, threads);
  }

  std::vector<std::pair<Address, int>> launches;
  Packed packed;
};

using FastCall = PyObject* (*)(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

// A plain built-in function, which passes its arguments to kCall with a Callable that it owns.
// pybind11's own dispatch would be a tenth of a warm call.
template <class Callable, py::object (*kCall)(Callable&, PyObject* const*, size_t)>
py::object as_function(Callable* callable) {
  FastCall call = [](PyObject* self, PyObject* const* values, Py_ssize_t count) -> PyObject* {
    try {
      auto& target = *static_cast<Callable*>(PyCapsule_GetPointer(self, nullptr));
      return kCall(target, values, count).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{"call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
  const py::capsule self(callable, +[](void* owned) { delete static_cast<Callable*>(owned); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

py::object result_of(PyObject* returned) {
  if (!returned) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(returned);
}

TensorView describe(PyObject* tensor) {
  static const ExchangeApi* const api = ExchangeApi::of(py::type::handle_of(tensor));
  return api->describe(tensor);
}

// Of a tensor, of None, or the integer itself.
Address address_of(PyObject* object) {
  if (object == Py_None) return 0;
  if (!PyLong_Check(object)) {
    return describe(object).address();
  }
  void* address = PyLong_AsVoidPtr(object);
  if (!address && PyErr_Occurred()) throw py::error_already_set();
  return reinterpret_cast<Address>(address);
}

// Takes the stream and then one value for each pointer.
template <class Launcher>
py::object launch(Launcher& launcher, PyObject* const* values, size_t count) {
  const std::vector<size_t>& offsets = launcher.packed.offsets;
  if (count != offsets.size() + 1) {
    throw py::type_error("it takes a stream and " + std::to_string(offsets.size()) + " tensors");
  }
  Arguments arguments(launcher.packed);
  for (size_t i = 0; i < offsets.size(); ++i) arguments.set(offsets[i], address_of(values[i + 1]));
  PyObject* described = nullptr;
  TensorView view;
  for (const Fill& fill : launcher.packed.fills) {
    PyObject* tensor = values[fill.tensor + 1];
    if (tensor == Py_None || PyLong_Check(tensor)) throw py::type_error("a size needs its tensor");
    if (tensor != described) view = describe(described = tensor);
    arguments.fill(fill, view);
  }
  launcher.run(arguments, address_of(values[0]));
  return py::none();
}

template <class Launcher, class... Fields>
py::object make_launcher(Fields... fields, std::string bytes, std::vector<size_t> offsets,
                         std::vector<Fill> fills) {
  return as_function<Launcher, launch<Launcher>>(
      new Launcher{std::move(fields)..., Packed(bytes, offsets, fills)});
}

// A warm call: it takes the tensors that are read, and allocates the results and then a workspace.
// It returns the first result, or with kAll a list of them.
struct Allocating {
  template <bool kAll>
  static py::object call(Allocating& self, PyObject* const* read, size_t count) {
    constexpr size_t kMost = 16;
    if (std::max(count, self.allocators.size()) > kMost) throw py::type_error("too many tensors");
    py::object stream = result_of(PyObject_CallNoArgs(self.stream.ptr())), written[kMost];
    PyObject* values[1 + 2 * kMost] = {stream.ptr()};
    PyObject** next = std::copy_n(read, count, values + 1);
    for (size_t i = 0; i < self.allocators.size(); ++i) {
      const py::object& allocate = self.allocators[i];
      written[i] = allocate.is_none() ? allocate : result_of(PyObject_CallNoArgs(allocate.ptr()));
      *next++ = written[i].ptr();
    }
    result_of(PyObject_Vectorcall(self.launch.ptr(), values, next - values, nullptr));
    if (!kAll) return written[0];
    py::list results(self.allocators.size() - 1);
    for (size_t i = 0; i + 1 < self.allocators.size(); ++i) results[i] = written[i];
    return std::move(results);
  }

  py::object launch, stream;
  std::vector<py::object> allocators;  // None for a tensor that is left out
};

template <bool kAll>
py::object make_allocating(py::object launch, py::object stream,
                           std::vector<py::object> allocators) {
  if (allocators.empty()) throw py::value_error("a call needs a result");
  return as_function<Allocating, Allocating::call<kAll>>(
      new Allocating{launch, stream, allocators});
}

py::object read_signature(SignatureReader& reader, PyObject* const* arguments, size_t count) {
  return reader.read(arguments, count);
}

py::object make_signature_reader(py::tuple types, py::tuple settings) {
  return as_function<SignatureReader, read_signature>(new SignatureReader(types, settings));
}

py::object read_bucket(BucketReader& reader, PyObject* const* arguments, size_t count) {
  return reader.read(arguments, count);
}

py::object make_bucket_reader(py::tuple types, py::tuple settings, std::vector<std::string> axes) {
  return as_function<BucketReader, read_bucket>(new BucketReader(types, settings, axes));
}

Address load_module(const Driver& driver, const std::string& code) {
  Driver::Scope scope(driver);
  Handle module;
  // HIP does not promise to copy the image, and a module stays loaded for ever.
  driver.load_module(&module, (driver.hip ? *new std::string(code) : code).c_str());
  return reinterpret_cast<Address>(module);
}

Address find_function(const Driver& driver, Address module, const std::string& name,
                      int shared_bytes) {
  constexpr int kMaxDynamicSharedBytes = 8;
  Driver::Scope scope(driver);
  Handle function;
  driver.get_function(&function, handle(module), name.c_str());
  if (!driver.hip) driver.set_function_attribute(function, kMaxDynamicSharedBytes, shared_bytes);
  return reinterpret_cast<Address>(function);
}

int resident_blocks(const Driver& driver, Address function, int threads, size_t shared_bytes) {
  Driver::Scope scope(driver);
  int blocks = 0;
  driver.resident_blocks(&blocks, handle(function), threads, shared_bytes);
  return blocks;
}

// A pair of events, which live as long as the process.
class Stopwatch {
 public:
  explicit Stopwatch(std::shared_ptr<Driver> driver) : driver_(std::move(driver)) {
    Driver::Scope scope(*driver_);
    driver_->create_event(&start_, 0);
    driver_->create_event(&stop_, 0);
  }

  float time_ms(Address stream, const std::function<void()>& enqueue) {
    Driver::Scope scope(*driver_);
    driver_->record_event(start_, handle(stream));
    enqueue();
    driver_->record_event(stop_, handle(stream));
    {
      py::gil_scoped_release unlocked;
      driver_->await_event(stop_);
    }
    float elapsed = 0;
    driver_->elapsed_ms(&elapsed, start_, stop_);
    return elapsed;
  }

 private:
  std::shared_ptr<Driver> driver_;
  Handle start_, stop_;
};

}  // namespace

PYBIND11_MODULE(launcher, module) {
  py::register_exception<MissingEntry>(module, "MissingEntry", PyExc_RuntimeError);
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver")
      .def(py::init<std::string, bool, int>(), py::arg("library"), py::arg("hip"), py::arg("index"))
      .def("attribute", &Driver::attribute)
      .def("load_module", load_module)
      .def("find_function", find_function)
      .def("resident_blocks", resident_blocks);
  py::class_<Stopwatch>(module, "Stopwatch")
      .def(py::init<std::shared_ptr<Driver>>())
      .def("time_ms", &Stopwatch::time_ms);
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<size_t, uint32_t, std::array<uint64_t, 4>, std::array<uint64_t, 3>, uint32_t,
                    uint32_t>())
      .def("follow", &TensorMap::follow);
  py::class_<Fill>(module, "Fill").def(py::init<size_t, int, size_t, bool, int, int>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<Address, std::array<unsigned, 3>, unsigned, unsigned, std::vector<TensorMap>,
                    std::vector<int>, unsigned, bool>());
  module.def("gpu_launcher",
             make_launcher<GpuLauncher, std::shared_ptr<Driver>, std::vector<Launch>>, py::arg(),
             py::arg(), py::arg(), py::arg(), py::arg("fills") = std::vector<Fill>());
  module.def("cpu_launcher", make_launcher<CpuLauncher, std::vector<std::pair<Address, int>>>,
             py::arg(), py::arg(), py::arg(), py::arg("fills") = std::vector<Fill>());
  module.def("bucket_reader", make_bucket_reader);
  module.def("allocating", make_allocating<false>);
  module.def("allocating_all", make_allocating<true>);
  module.def("signature_reader", make_signature_reader);
}

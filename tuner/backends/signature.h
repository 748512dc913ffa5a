// All that a prepared launch depends on, as bytes to key a dictionary with. Python takes longer to
// read that off the tensors than the driver takes to launch the kernel.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>

// DLPack's DLTensor and DLPackExchangeAPI, a stable interface that needs no header of PyTorch's.
struct TensorView {
  uintptr_t data;
  int32_t device_type, device_index, dimensions;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  static const ExchangeApi* of(pybind11::handle tensor_type) {
    const pybind11::capsule capsule(tensor_type.attr("__dlpack_c_exchange_api__"));
    return static_cast<ExchangeApi*>(capsule.get_pointer());
  }

  TensorView describe(PyObject* tensor) const {
    TensorView found = {};
    if (view(tensor, &found)) throw pybind11::error_already_set();
    return found;
  }

  uint32_t major_version, minor_version;
  void* others[4];
  int (*view)(PyObject* tensor, TensorView* view);  // sets a Python error where it fails
};

class SignatureReader {
 public:
  // `types` are the classes of tensor that it reads, torch.Tensor first. Each of `settings` is a
  // function that returns a small integer or a list of them.
  SignatureReader(pybind11::tuple types, pybind11::tuple settings)
      : types_(types),
        settings_(settings),
        is_neg_(types[0].attr("is_neg")),
        api_(ExchangeApi::of(types[0])) {}

  // Takes tensors, None, and tuples, of which only the items' types count: Python's own comparison
  // takes 64.0 for 64. Returns None if a kernel cannot read a tensor's values at its address.
  pybind11::object read(PyObject* const* arguments, Py_ssize_t count) const {
    Bytes bytes;
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (arguments[i] == Py_None || PyTuple_Check(arguments[i])) {
        add_types(arguments[i], bytes);
      } else if (!add_tensor(arguments[i], bytes)) {
        return pybind11::none();
      }
    }
    for (pybind11::handle setting : settings_) {
      add_integers(owned(PyObject_CallNoArgs(setting.ptr())).ptr(), bytes);
    }
    return pybind11::bytes(bytes.data, bytes.size);
  }

 private:
  struct Bytes {
    template <class Value>
    void add(const Value& value) {
      if (size + sizeof value > sizeof data) throw std::length_error("the signature is too long");
      std::memcpy(data + size, &value, sizeof value);
      size += sizeof value;
    }
    char data[1024];
    size_t size = 0;
  };

  // A function of PyTorch's stable C interface. It takes the address of an at::Tensor, which is one
  // pointer to the tensor's implementation, and returns 0 on success.
  using Getter = int32_t (*)(void* const* tensor, int64_t* result);

  static Getter getter(const char* name) {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void* function = dlsym(library ? library : RTLD_DEFAULT, name);
    if (!function) throw std::runtime_error(std::string("this PyTorch has no ") + name);
    return reinterpret_cast<Getter>(function);
  }

  static pybind11::object owned(PyObject* result) {
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  static void add_types(PyObject* object, Bytes& bytes) {
    bytes.add(Py_TYPE(object));
    if (!PyTuple_Check(object)) return;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
      add_types(PyTuple_GET_ITEM(object, i), bytes);
    }
  }

  static void add_integers(PyObject* object, Bytes& bytes) {
    if (!PyList_Check(object)) return bytes.add(static_cast<int16_t>(PyLong_AsLong(object)));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i) {
      add_integers(PyList_GET_ITEM(object, i), bytes);
    }
  }

  bool add_tensor(PyObject* tensor, Bytes& bytes) const {
    if (!has_known_type(tensor)) return false;
    const TensorView view = api_->describe(tensor);
    if (!is_in_memory(tensor, view)) return false;
    if (owned(PyObject_CallOneArg(is_neg_.ptr(), tensor)).ptr() != Py_False) return false;
    const int32_t misalignment = (view.data + view.byte_offset) % 16;
    bytes.add(Py_TYPE(tensor));
    bytes.add(view.dimensions);
    const int32_t header[] = {view.device_type, view.device_index,
                              view.type_code | view.type_bits << 8 | view.type_lanes << 16,
                              misalignment};
    bytes.add(header);
    for (int i = 0; i < view.dimensions; ++i) {
      bytes.add(view.sizes[i]);
      bytes.add(view.strides[i]);
    }
    return true;
  }

  bool has_known_type(PyObject* object) const {
    for (pybind11::handle type : types_) {
      if (type.ptr() == reinterpret_cast<PyObject*>(Py_TYPE(object))) return true;
    }
    return false;
  }

  // A storage can be freed or shrunk under its tensor, and some tensors never have any memory.
  bool is_in_memory(PyObject* tensor, const TensorView& view) const {
    void* implementation = PyLong_AsVoidPtr(owned(PyObject_GetAttr(tensor, cdata_.ptr())).ptr());
    if (!implementation) throw pybind11::error_already_set();
    int64_t first, storage_bytes;
    if (storage_offset_(&implementation, &first)) return false;
    if (storage_bytes_(&implementation, &storage_bytes)) return false;
    int64_t last = first;
    for (int i = 0; i < view.dimensions; ++i) last += (view.sizes[i] - 1) * view.strides[i];
    const int64_t element_bytes = view.type_bits / 8;
    const uintptr_t address = view.data + view.byte_offset;
    return address > uintptr_t(first * element_bytes) &&
           (last + 1) * element_bytes <= storage_bytes;
  }

  pybind11::tuple types_, settings_;
  pybind11::object is_neg_, cdata_ = owned(PyUnicode_InternFromString("_cdata"));
  const ExchangeApi* api_;
  Getter storage_offset_ = getter("aoti_torch_get_storage_offset");
  Getter storage_bytes_ = getter("aoti_torch_get_storage_size");
};

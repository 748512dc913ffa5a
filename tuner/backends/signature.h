// All that a prepared launch depends on in some tensors, as bytes to key a dictionary with. Python
// takes longer to read that off the tensors than the driver takes to launch the kernel.
#pragma once

#include <Python.h>

#include <cstdint>
#include <cstring>

// DLPack's DLTensor and DLPackExchangeAPI, a stable interface that needs no header of PyTorch's.
struct TensorView {
  uintptr_t data;
  int32_t device_type, device_index, dimensions;
  uint32_t dtype;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  void* others[4];
  int (*view)(PyObject* tensor, TensorView* view);  // sets a Python error where it fails
};

// Takes tensors or None. Raises for anything else, and for a tensor that is not dense.
inline PyObject* signature(PyObject* capsule, PyObject* const* tensors, Py_ssize_t count) {
  const auto* api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) return nullptr;
  struct Header {
    const PyTypeObject* type;
    int32_t device_type, device_index;
    uint32_t dtype;
    uint16_t dimensions, misalignment;
  };
  char bytes[1024];
  size_t size = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    TensorView view = {};
    if (tensors[i] != Py_None && api->view(tensors[i], &view)) return nullptr;
    const size_t list_bytes = view.dimensions * sizeof(int64_t);
    if (size + sizeof(Header) + 2 * list_bytes > sizeof bytes) {
      return PyErr_Format(PyExc_TypeError, "the tensors have too many dimensions");
    }
    const Header header{Py_TYPE(tensors[i]),
                        view.device_type,
                        view.device_index,
                        view.dtype,
                        static_cast<uint16_t>(view.dimensions),
                        static_cast<uint16_t>((view.data + view.byte_offset) % 16)};
    auto append = [&](const void* source, size_t length) {
      if (length) std::memcpy(bytes + size, source, length);
      size += length;
    };
    append(&header, sizeof header);
    append(view.sizes, list_bytes);
    append(view.strides, list_bytes);
  }
  return PyBytes_FromStringAndSize(bytes, size);
}

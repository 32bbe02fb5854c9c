"""DLPack support that NumPy lacks: bfloat16 and device memory. Also a fast way to wrap a host pointer."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(type, cnp.dtype, int, const cnp.npy_intp *, const cnp.npy_intp *, void *, int, void *)

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

# The structures of dlpack.h.
cdef struct DLTensor:
    void *data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct DLManagedTensor:
    DLTensor tensor
    PyObject *manager_ctx
    void (*deleter)(DLManagedTensor *) noexcept nogil

cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void *manager_ctx
    void *deleter
    uint64_t flags
    DLTensor tensor

cpdef enum:
    UNSIGNED = 1
    FLOAT = 2
    BFLOAT = 4


cdef DLTensor *get_capsule_tensor(capsule) noexcept:
    cdef DLManagedTensorVersioned *versioned
    if PyCapsule_IsValid(capsule, "dltensor"):
        return <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLManagedTensorVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major == 1:
            return &versioned.tensor
    return NULL


def relabel_bfloat16(capsule):
    cdef DLTensor *tensor = get_capsule_tensor(capsule)
    if tensor == NULL or tensor.type_code != BFLOAT or tensor.bits != 16:
        return False
    tensor.type_code = UNSIGNED
    return True


def describe_capsule(capsule):
    cdef DLTensor *tensor = get_capsule_tensor(capsule)
    if tensor == NULL or tensor.lanes != 1:
        raise BufferError("__dlpack__ must return a capsule with major version 1 and lanes == 1")
    shape = tuple([tensor.shape[d] for d in range(tensor.ndim)])
    strides = tuple([tensor.strides[d] * (tensor.bits // 8) for d in range(tensor.ndim)]) if tensor.strides else None
    return <uintptr_t>tensor.data + tensor.byte_offset, shape, strides, tensor.type_code, tensor.bits


def wrap_host_pointer(owner, uintptr_t pointer, shape, cnp.dtype dtype not None):
    cdef cnp.npy_intp dims[64]
    cdef int ndim = len(shape)
    if ndim > 64:
        raise ValueError(f"shape must have at most 64 dimensions, got {ndim}")
    for d in range(ndim):
        dims[d] = shape[d]
    Py_INCREF(dtype)  # PyArray_NewFromDescr steals this reference
    array = PyArray_NewFromDescr(cnp.ndarray, dtype, ndim, dims, NULL, <void *>pointer, cnp.NPY_ARRAY_WRITEABLE, NULL)
    cnp.set_array_base(array, owner)
    return array


cdef void delete_managed_tensor(DLManagedTensor *managed) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>managed.manager_ctx)
    free(managed)


cdef void delete_unconsumed_capsule(capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_managed_tensor(<DLManagedTensor *>PyCapsule_GetPointer(capsule, "dltensor"))


def export_array(
    owner, uintptr_t pointer, tuple shape, uint8_t type_code, uint8_t bits, int32_t device_type, int32_t device_index
):
    cdef int ndim = len(shape)
    cdef DLManagedTensor *managed = <DLManagedTensor *>calloc(1, sizeof(DLManagedTensor) + 2 * ndim * sizeof(int64_t))
    if managed == NULL:
        raise MemoryError
    cdef int64_t *dims = <int64_t *>(managed + 1)
    cdef int64_t *strides = dims + ndim
    cdef int64_t stride = 1
    for d in reversed(range(ndim)):
        dims[d], strides[d] = shape[d], stride
        stride *= dims[d]
    managed.tensor = DLTensor(<void *>pointer, device_type, device_index, ndim, type_code, bits, 1, dims, strides, 0)
    managed.manager_ctx, managed.deleter = <PyObject *>owner, delete_managed_tensor
    Py_INCREF(owner)
    return PyCapsule_New(managed, "dltensor", delete_unconsumed_capsule)

/* The Python binding. It passes addresses through: packing.py and its callers own and check every buffer. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>

#include "core/ptpe.h"

/* Numbers next to zero are common in Gaussian tails, and cost a hundred cycles each unless they are flushed. */
#if defined(__x86_64__) || defined(_M_X64)
#include <xmmintrin.h>
#define WITHOUT_DENORMALS(statement)                                                                                   \
    do {                                                                                                               \
        const unsigned mode = _mm_getcsr();                                                                            \
        _mm_setcsr(mode | 0x8040);                                                                                     \
        statement;                                                                                                     \
        _mm_setcsr(mode);                                                                                              \
    } while (0)
#else
#define WITHOUT_DENORMALS(statement) statement
#endif

#define ADDRESS(type, i) ((type)PyLong_AsVoidPtr(args[i]))
#define KERNEL ADDRESS(const ptpe_kernel *, 0)

static PyObject *stage_work(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return PyLong_FromSize_t(KERNEL->stage_work(ADDRESS(const ptpe_stage *, 1), (int)PyLong_AsLong(args[2])));
}

static PyObject *job_work(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return PyLong_FromSize_t(KERNEL->job_work(ADDRESS(const ptpe_job *, 1)));
}

static PyObject *transform_work(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return PyLong_FromSize_t(KERNEL->transform_work(ADDRESS(const ptpe_function *, 1)));
}

static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const ptpe_kernel *kernel = KERNEL;
    ptpe_job *job = ADDRESS(ptpe_job *, 1);
    void *work = ADDRESS(void *, 2);
    int failure;
    Py_BEGIN_ALLOW_THREADS
    WITHOUT_DENORMALS(failure = kernel->run(job, work));
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(failure);
}

static PyObject *transform(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const ptpe_kernel *kernel = KERNEL;
    const ptpe_function *function = ADDRESS(const ptpe_function *, 1);
    const int64_t tracks = PyLong_AsLongLong(args[2]);
    void *inputs = ADDRESS(void *, 3), *known = ADDRESS(void *, 4), *results = ADDRESS(void *, 5), *work = ADDRESS(void *, 6);
    Py_BEGIN_ALLOW_THREADS
    WITHOUT_DENORMALS(kernel->transform(function, tracks, inputs, known, results, work));
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

/* `entries` and `snapshots` are tuples of the triples that capture/owners.py describes. */
static int is_unchanged(PyObject *entries, PyObject *snapshots) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entries); i++) {
        PyObject **entry = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(entries, i), 0);
        if (PyDict_GetItemWithError(entry[0], entry[1]) != entry[2]) return 0;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(snapshots); i++) {
        PyObject **snapshot = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(snapshots, i), 0);
        PyObject *found = PyObject_CallNoArgs(snapshot[0]);
        const int same = found && PyObject_RichCompareBool(found, snapshot[1], Py_EQ) == 1;
        const size_t size = (size_t)PyBytes_GET_SIZE(snapshot[2]);
        Py_XDECREF(found);
        if (!same || (size && memcmp(PyLong_AsVoidPtr(snapshot[1]), PyBytes_AS_STRING(snapshot[2]), size))) return 0;
    }
    return 1;
}

static PyObject *unchanged(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    const int same = is_unchanged(args[0], args[1]);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

/* What an online step needs, made once. stepper.py mirrors it. */
typedef struct {
    const ptpe_kernel *kernel;
    const ptpe_stage *stage;
    PyTypeObject *array_type;
    PyObject *entries, *snapshots;
    const int32_t *sources; /* for each known input, its place in u, or u_size for dt */
    double *numbers;        /* scratch: u and dt, or z, or a covariance */
    void *known, *z, *given_noise, *work;
    const void *noise, *input_noise;
    int32_t size, u_size, known_size;
    uint8_t rejected; /* by the last step */
} plan;

static int read_number(PyObject *object, double *number) {
    if (PyFloat_Check(object)) return *number = PyFloat_AS_DOUBLE(object), 1;
    int overflow = !PyLong_CheckExact(object);
    if (!overflow) *number = (double)PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

/* Read a number, a list or tuple of them, or a plain float array of `size` values, or (size, size) if `square`.
 * Gives the number of axes, or -1 for anything else. */
static int read_numbers(const plan *p, PyObject *object, double *numbers, Py_ssize_t size, int square) {
    if (read_number(object, numbers)) return 0;
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
        if (PySequence_Fast_GET_SIZE(object) != size) return -1;
        for (Py_ssize_t i = 0; i < size; i++) {
            if (!read_number(PySequence_Fast_GET_ITEM(object, i), numbers + i)) return -1;
        }
        return 1;
    }
    Py_buffer b;
    if (!Py_IS_TYPE(object, p->array_type)) return -1;
    if (PyObject_GetBuffer(object, &b, PyBUF_RECORDS_RO)) return PyErr_Clear(), -1;
    const int wide = !strcmp(b.format, "d"), narrow = !strcmp(b.format, "f");
    int axes = (wide || narrow) && b.ndim <= 1 + square ? b.ndim : -1;
    for (int axis = 0; axis < axes; axis++) axes = b.shape[axis] == size ? axes : -1;
    for (Py_ssize_t i = 0; axes >= 0 && i < (axes == 2 ? size : 1); i++) {
        for (Py_ssize_t j = 0; j < (axes ? size : 1); j++) {
            const char *at = (const char *)b.buf + (axes ? j * b.strides[axes - 1] + (i ? i * b.strides[0] : 0) : 0);
            *numbers++ = wide ? *(const double *)at : *(const float *)at;
        }
    }
    PyBuffer_Release(&b);
    return axes;
}

static int read_vector(const plan *p, PyObject *object, double *numbers, Py_ssize_t size) {
    const int axes = read_numbers(p, object, numbers, size, 0);
    return axes == 1 || (axes == 0 && size == 1);
}

/* Gives whether the number is not infinite in the kernel's precision. */
static int write_real(const plan *p, void *to, Py_ssize_t i, double number) {
    if (p->kernel->real_size == sizeof(float)) return !isinf(((float *)to)[i] = (float)number);
    return !isinf(((double *)to)[i] = number);
}

static int read_inputs(const plan *p, PyObject *u, PyObject *dt, PyObject *z, PyObject *noise) {
    const Py_ssize_t m = p->stage->size;
    double *numbers = p->numbers;
    if (u != Py_None && !read_vector(p, u, numbers, p->u_size)) return 0;
    if (dt != Py_None && !(read_numbers(p, dt, numbers + p->u_size, 1, 0) == 0 && numbers[p->u_size] >= 0)) return 0;
    for (int i = 0; i < p->u_size + (dt != Py_None); i++) {
        if (!isfinite(numbers[i])) return 0;
    }
    for (int i = 0; i < p->known_size; i++) {
        if (!write_real(p, p->known, i, numbers[p->sources[i]])) return 0;
    }
    if (p->stage->measures && z != Py_None && !read_vector(p, z, numbers, m)) return 0;
    for (int i = 0; p->stage->measures && i < m; i++) {
        if (!write_real(p, p->z, i, z == Py_None ? NAN : numbers[i])) return 0;
    }
    if (noise == Py_None) return 1;
    const int axes = read_numbers(p, noise, numbers, m, 1);
    for (Py_ssize_t i = 0; axes >= 0 && i < m * m; i++) {
        write_real(p, p->given_noise, i, axes == 2 ? numbers[i] : i % (m + 1) ? 0 : numbers[axes ? i / m : 0]);
    }
    return axes >= 0;
}

/* step(plan, belief, next, u, dt, z, noise) gives the log-likelihood, or None if anything at all is out of the
 * ordinary. The caller then takes the general path, which does the work or explains the fault. */
static PyObject *step(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    plan *p = ADDRESS(plan *, 0);
    const Py_ssize_t bytes = (Py_ssize_t)p->size * (p->size + 1) * p->kernel->real_size;
    const int own_noise = args[6] != Py_None;
    int failure = 1;
    double log_likelihood = 0;
    Py_buffer belief, next;
    if (!is_unchanged(p->entries, p->snapshots) || !read_inputs(p, args[3], args[4], args[5], args[6])) {
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    if (PyObject_GetBuffer(args[1], &belief, PyBUF_SIMPLE)) return NULL;
    if (PyObject_GetBuffer(args[2], &next, PyBUF_WRITABLE)) return PyBuffer_Release(&belief), NULL;
    if (belief.len == bytes && next.len == bytes) {
        const ptpe_data data = {p->known, p->z, own_noise ? p->given_noise : p->noise, p->input_noise,
                                NULL, NULL, &p->rejected};
        WITHOUT_DENORMALS(
            failure = p->kernel->advance(p->stage, p->size, belief.buf, &data, own_noise, next.buf, &log_likelihood, p->work));
    }
    PyBuffer_Release(&belief), PyBuffer_Release(&next);
    return failure ? Py_NewRef(Py_None) : PyFloat_FromDouble(log_likelihood);
}

#define ADD_KERNELS(name)                                                                                              \
    do {                                                                                                               \
        extern const ptpe_kernel ptpe_##name##_double, ptpe_##name##_float;                                            \
        PyObject *pair = Py_BuildValue("(NN)", PyLong_FromVoidPtr((void *)&ptpe_##name##_double),                      \
                                       PyLong_FromVoidPtr((void *)&ptpe_##name##_float));                              \
        if (!pair || PyDict_SetItemString(found, #name, pair)) return Py_XDECREF(pair), Py_DECREF(found), NULL;        \
        Py_DECREF(pair);                                                                                               \
    } while (0)

/* The builds that this processor can run, fastest first: {name: (double kernel, float kernel)}. */
static PyObject *kernels(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *found = PyDict_New();
    if (!found) return NULL;
#ifdef PTPE_HAVE_avx512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        ADD_KERNELS(avx512);
    }
#endif
#ifdef PTPE_HAVE_avx2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) ADD_KERNELS(avx2);
#endif
#ifdef PTPE_HAVE_portable
    ADD_KERNELS(portable);
#endif
    ADD_KERNELS(scalar);
    return found;
}

static PyObject *sizes(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return Py_BuildValue("(nnnnn)", sizeof(ptpe_op), sizeof(ptpe_stage), sizeof(ptpe_feed), sizeof(ptpe_job), sizeof(plan));
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    METHOD(kernels),   METHOD(sizes),     METHOD(stage_work), METHOD(job_work), METHOD(transform_work),
    METHOD(transform), METHOD(unchanged), METHOD(run),        METHOD(step),     {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", NULL, -1, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__core(void) { return PyModule_Create(&module); }

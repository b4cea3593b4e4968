/* The two operations that sit in hot loops. _definition.py has their twins and the layouts.
 *
 * A method holds the GIL and runs no Python code while it updates, so no thread, signal handler
 * or collection can come between. Shared words are updated atomically all the same: a forked child
 * can record before it has been given words of its own.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <structmember.h>

enum { SUM, SQUARES, LOWEST, HIGHEST, FIRST_BUCKET };

typedef struct {
    PyObject_HEAD
    Py_buffer buffer;
    char is_asleep;
} Words;

typedef struct {
    PyObject_HEAD
    Words *own, *shared;
    double *limits;
    Py_ssize_t limit_count;
} Cell;

static PyObject *words_type;

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *words_point(Words *self, PyObject *view) {
    Py_buffer fresh, old = self->buffer;
    if (PyObject_GetBuffer(view, &fresh, PyBUF_WRITABLE) < 0) return NULL;
    if (old.obj && fresh.len != old.len) {
        PyBuffer_Release(&fresh);
        return PyErr_Format(PyExc_ValueError, "the words must keep their size");
    }
    self->buffer = fresh;
    PyBuffer_Release(&old);
    Py_RETURN_NONE;
}

static void words_free(Words *self) {
    PyBuffer_Release(&self->buffer);
    free_object((PyObject *)self);
}

static PyObject *cell_bind(Cell *self, PyObject *args) {
    Words *own, *shared;
    PyObject *limits = NULL;
    if (!PyArg_ParseTuple(args, "O!O!|O!", words_type, &own, words_type, &shared, &PyTuple_Type,
                          &limits))
        return NULL;
    Py_ssize_t count = limits ? PyTuple_Size(limits) : 0;
    Py_ssize_t size = 8 * (limits ? FIRST_BUCKET + count + 1 : 2);
    if (self->own || own->buffer.len != size || shared->buffer.len != size)
        return PyErr_Format(PyExc_ValueError, "the words do not fit this cell");
    if (limits && !(self->limits = PyMem_Calloc((size_t)count + 1, sizeof(double))))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        self->limits[i] = PyFloat_AsDouble(PyTuple_GetItem(limits, i));
    if (PyErr_Occurred()) return NULL;
    self->limit_count = count;
    self->own = (Words *)Py_NewRef((PyObject *)own);
    self->shared = (Words *)Py_NewRef((PyObject *)shared);
    Py_RETURN_NONE;
}

static void cell_free(Cell *self) {
    Py_XDECREF((PyObject *)self->own);
    Py_XDECREF((PyObject *)self->shared);
    PyMem_Free(self->limits);
    free_object((PyObject *)self);
}

static PyObject *only_value(Cell *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    if (!self->own) return PyErr_Format(PyExc_TypeError, "get a cell from its metric's get_cell");
    if (names ? count == 0 && PyTuple_Size(names) == 1 &&
                    PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, 0), "value") == 0
              : count == 1)
        return args[0];
    return PyErr_Format(PyExc_TypeError, "expected one argument, value");
}

/* Anything unusual is converted, or refused in words, by the Python class. */
static PyObject *checked(Cell *self, PyObject *value) {
    return PyObject_CallMethod((PyObject *)self, "_checked", "(O)", value);
}

static PyObject *done(Cell *self) {
    if (self->shared->is_asleep) return PyObject_CallMethod((PyObject *)self->shared, "wake", NULL);
    Py_RETURN_NONE;
}

static PyObject *increase_by(Cell *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *value = only_value(self, args, count, names);
    if (!value) return NULL;
    int overflow;
    long long step = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : -1;
    if (step < 0) {
        if (!(value = checked(self, value))) return NULL;
        step = PyLong_AsLongLong(value);
        Py_DECREF(value);
        if (PyErr_Occurred()) return NULL;
    }
    uint64_t *own = self->own->buffer.buf, *shared = self->shared->buffer.buf;
    own[0] += (uint64_t)step;
    own[1] += own[0] < (uint64_t)step;
    if (__atomic_add_fetch(shared, (uint64_t)step, __ATOMIC_RELAXED) < (uint64_t)step)
        __atomic_add_fetch(shared + 1, 1, __ATOMIC_RELAXED);
    return done(self);
}

static void add_atomically(double *total, double value) {
    double seen = *total, next;
    do next = seen + value;
    while (!__atomic_compare_exchange(total, &seen, &next, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

static void widen(double *words, double value) {
    if (value < words[LOWEST]) words[LOWEST] = value;
    if (value > words[HIGHEST]) words[HIGHEST] = value;
}

static PyObject *add(Cell *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *value = only_value(self, args, count, names);
    if (!value) return NULL;
    if (!self->limits) return PyErr_Format(PyExc_TypeError, "this cell has no buckets");
    int is_plain = PyFloat_CheckExact(value) || PyLong_CheckExact(value);
    double sample = is_plain ? PyFloat_AsDouble(value) : Py_NAN;
    if (sample != sample || (sample == -1 && PyErr_Occurred())) {
        PyErr_Clear();
        if (!(value = checked(self, value))) return NULL;
        sample = PyFloat_AsDouble(value);
        Py_DECREF(value);
        if (PyErr_Occurred()) return NULL;
    }
    Py_ssize_t low = 0, high = self->limit_count;
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (self->limits[middle] < sample) low = middle + 1;
        else high = middle;
    }
    int is_on_limit = low < self->limit_count && self->limits[low] == sample;
    /* Or the compiler may fuse it into the sum, and round otherwise than Python does. */
    volatile double square = sample * sample;
    double *own = self->own->buffer.buf, *shared = self->shared->buffer.buf;
    own[SUM] += sample;
    own[SQUARES] += square;
    widen(own, sample);
    ((uint64_t *)own)[FIRST_BUCKET + low + is_on_limit]++;
    add_atomically(shared + SUM, sample);
    add_atomically(shared + SQUARES, square);
    widen(shared, sample);
    __atomic_add_fetch((uint64_t *)shared + FIRST_BUCKET + low, 1, __ATOMIC_RELAXED);
    return done(self);
}

#define ONE_VALUE(name, about)                                                   \
    {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL | METH_KEYWORDS, \
     #name "($self, /, value)\n--\n\n" about}
#define BIND {"_bind", (PyCFunction)cell_bind, METH_VARARGS, NULL}
#define SPEC(name, type, slots) \
    {"steplens.metrics._native." name, sizeof(type), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots}

static PyMethodDef words_methods[] = {{"point", (PyCFunction)words_point, METH_O, NULL}, {0}};
static PyMemberDef words_members[] = {
    {"view", T_OBJECT_EX, offsetof(Words, buffer.obj), READONLY, NULL},
    {"is_asleep", T_BOOL, offsetof(Words, is_asleep), 0, NULL},
    {0}};
static PyMethodDef counting_methods[] = {
    ONE_VALUE(increase_by, "Adds a whole number that is not negative."), BIND, {0}};
static PyMethodDef sampling_methods[] = {ONE_VALUE(add, "Adds a sample."), BIND, {0}};

static PyType_Slot words_slots[] = {
    {Py_tp_dealloc, words_free}, {Py_tp_methods, words_methods}, {Py_tp_members, words_members}, {0}};
static PyType_Slot counting_slots[] = {
    {Py_tp_dealloc, cell_free}, {Py_tp_methods, counting_methods}, {0}};
static PyType_Slot sampling_slots[] = {
    {Py_tp_dealloc, cell_free}, {Py_tp_methods, sampling_methods}, {0}};
static PyType_Spec specs[] = {SPEC("Words", Words, words_slots),
                              SPEC("Counting", Cell, counting_slots),
                              SPEC("Sampling", Cell, sampling_slots)};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof specs / sizeof *specs; i++) {
        PyObject *type = PyType_FromSpec(&specs[i]);
        if (!type || PyModule_AddType(module, (PyTypeObject *)type) < 0) Py_CLEAR(module);
        if (i == 0) words_type = type;
        else Py_XDECREF(type);
    }
    return module;
}

#include "client/torch/extension/bindings.h"

struct bound bound;
struct names names;

bool intern_names(void)
{
#define INTERN(name) names.name = PyErr_Occurred() ? NULL : PyUnicode_InternFromString(#name);
    NAMES(INTERN)
    return !PyErr_Occurred();
}

PyObject *take_error(void)
{
    OWNED type = NULL;
    OWNED traceback = NULL;
    PyObject *error;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    return error;
}

bool restore_error(PyObject *error)
{
    PyErr_Restore(share((PyObject *)Py_TYPE(error)), share(error), PyException_GetTraceback(error));
    return false;
}

static void bind_object(PyObject *objects, const char *name, PyObject **place)
{
    PyObject *object = PyDict_GetItemString(objects, name);
    if (object)
        replace(place, object);
}

static void bind_address(PyObject *objects, const char *name, void *place)
{
    PyObject *object = PyDict_GetItemString(objects, name);
    if (!object)
        return;
    void *address = PyLong_AsVoidPtr(object);
    memcpy(place, &address, sizeof address);
}

static void bind_dlpack(PyObject *capsule)
{
    static const char name[] = "dlpack_exchange_api";
    const struct dlpack_interface *interface =
        PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    bound.dlpack = interface && interface->major == DLPACK_MAJOR ? interface->describe : NULL;
}

PyObject *bind_objects(PyObject *module, PyObject *nothing, PyObject *objects)
{
    if (!objects)
        return PyErr_Format(PyExc_TypeError, "expected keywords");
#define BIND(name) bind_object(objects, #name, &bound.name);
    BOUND_OBJECTS(BIND)
    bind_address(objects, "forward", &bound.forward);
    bind_address(objects, "recompute", &bound.recompute);
    bind_address(objects, "backward", &bound.backward);
    bind_address(objects, "backward_post", &bound.backward_post);
    bind_address(objects, "backward_wait", &bound.backward_wait);
    bind_address(objects, "sit_out", &bound.sit_out);
    bind_address(objects, "run_on_threads", &bound.run_on_threads);
    PyObject *capsule = PyDict_GetItemString(objects, "dlpack");
    if (capsule)
        bind_dlpack(capsule);
    return PyErr_Occurred() ? NULL : share(Py_None);
}

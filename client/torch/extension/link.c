#include "client/torch/extension/link.h"

#include "client/torch/extension/tensor.h"

PyObject *session_is_current(PyObject *module, PyObject *session)
{
    if (session == Py_None)
        return share(Py_False);
    OWNED has_expired = PyObject_GetAttr(session, names.has_expired);
    OWNED formed_in = has_expired ? CALL_METHOD(session, names.formed_in) : NULL;
    OWNED world = formed_in ? PyObject_CallObject(bound.default_group, NULL) : NULL;
    return world ? PyBool_FromLong(has_expired != Py_True && formed_in == world && world != Py_None)
                 : NULL;
}

PyObject *link_is_connected(PyObject *module, PyObject *link)
{
    OWNED session = PyObject_GetAttr(link, names.session);
    OWNED answer = session ? session_is_current(module, session) : NULL;
    return answer == Py_False && PyObject_SetAttr(link, names.session, Py_None) ? NULL
                                                                                : share(answer);
}

PyObject *find_connected_link(PyObject *key, PyObject *token)
{
    struct tensor tensor;
    OWNED address = read_tensor(token, true, &tensor) ? PyLong_FromVoidPtr(tensor.data) : NULL;
    PyObject *reference = address ? PyDict_GetItem(bound.links_by_token, address) : NULL;
    OWNED link = reference ? PyObject_CallObject(reference, NULL) : NULL;
    OWNED is_connected = link && link != Py_None ? link_is_connected(NULL, link) : NULL;
    if (is_connected == Py_True || PyErr_Occurred())
        return is_connected ? share(link) : NULL;
    OWNED found = CALL(bound.find_link, key, token);
    return found && take_nothing(CALL_METHOD(found, names.connect)) ? share(found) : NULL;
}

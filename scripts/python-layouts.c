// Prints the Rust value that says where one version of CPython has its fields.
// scripts/python-layouts compiles it against the headers of each version.
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#include <stddef.h>
#include <stdio.h>

#define SHOW(name, value) printf(name ": %zu,\n", (size_t)(value))
#define SOME(name, value) printf(name ": Some(%zu),\n", (size_t)(value))
#define NONE(name) printf(name ": None,\n")

static void print_threads(void) {
#if PY_MINOR_VERSION >= 13
    printf("threads: ThreadsSource::DebugOffsets(ThreadsLayout {\n");
    SHOW("first_interpreter", offsetof(_Py_DebugOffsets, runtime_state.interpreters_head));
    SHOW("next_interpreter", offsetof(_Py_DebugOffsets, interpreter_state.next));
    SHOW("first_thread", offsetof(_Py_DebugOffsets, interpreter_state.threads_head));
    SHOW("next_thread", offsetof(_Py_DebugOffsets, thread_state.next));
    SHOW("current", offsetof(_Py_DebugOffsets, thread_state.current_frame));
#else
    printf("threads: ThreadsSource::Fixed(ThreadsLayout {\n");
    SHOW("first_interpreter", offsetof(_PyRuntimeState, interpreters.head));
    SHOW("next_interpreter", offsetof(PyInterpreterState, next));
#if PY_MINOR_VERSION >= 11
    SHOW("first_thread", offsetof(PyInterpreterState, threads.head));
#else
    SHOW("first_thread", offsetof(PyInterpreterState, tstate_head));
#endif
    SHOW("next_thread", offsetof(PyThreadState, next));
    SHOW("current", offsetof(PyThreadState, cframe));
#endif
    printf("}),\n");
}

static void print_frames(void) {
#if PY_MINOR_VERSION >= 12
    printf("chain: Chain::EntryFrames {\n");
    SHOW("owner", offsetof(_PyInterpreterFrame, owner));
#if PY_MINOR_VERSION >= 14
    SHOW("first_entry_owner", FRAME_OWNED_BY_INTERPRETER);
#else
    SHOW("first_entry_owner", FRAME_OWNED_BY_CSTACK);
#endif
#if PY_MINOR_VERSION >= 13
    NONE("cframe_frame");
#else
    SOME("cframe_frame", offsetof(_PyCFrame, current_frame));
#endif
#elif PY_MINOR_VERSION == 11
    printf("chain: Chain::EntryFlags {\n");
    SHOW("is_entry", offsetof(_PyInterpreterFrame, is_entry));
    SHOW("cframe_frame", offsetof(_PyCFrame, current_frame));
    SHOW("cframe_previous", offsetof(_PyCFrame, previous));
#else
    printf("chain: Chain::FrameObjects {\n");
    SHOW("thread_frame", offsetof(PyThreadState, frame));
    SHOW("cframe_previous", offsetof(CFrame, previous));
#endif
    printf("},\nframe: FrameLayout {\n");
#if PY_MINOR_VERSION >= 13
    SHOW("code", offsetof(_PyInterpreterFrame, f_executable));
    SHOW("instruction", offsetof(_PyInterpreterFrame, instr_ptr));
#elif PY_MINOR_VERSION >= 11
    SHOW("code", offsetof(_PyInterpreterFrame, f_code));
    SHOW("instruction", offsetof(_PyInterpreterFrame, prev_instr));
#else
    SHOW("code", offsetof(PyFrameObject, f_code));
    SHOW("instruction", offsetof(PyFrameObject, f_lasti));
#endif
#if PY_MINOR_VERSION >= 11
    SHOW("previous", offsetof(_PyInterpreterFrame, previous));
    SHOW("size", offsetof(_PyInterpreterFrame, localsplus));
#else
    SHOW("previous", offsetof(PyFrameObject, f_back));
    SHOW("size", offsetof(PyFrameObject, f_lineno));
#endif
    printf("},\n");
}

static void print_code(void) {
    printf("code: CodeLayout {\n");
    SHOW("file", offsetof(PyCodeObject, co_filename));
    SHOW("line_table", offsetof(PyCodeObject, co_linetable));
    SHOW("first_line", offsetof(PyCodeObject, co_firstlineno));
#if PY_MINOR_VERSION >= 12
    SOME("version", offsetof(PyCodeObject, co_version));
#else
    NONE("version");
#endif
#if PY_MINOR_VERSION >= 11
    SHOW("name", offsetof(PyCodeObject, co_qualname));
    SHOW("size", offsetof(PyCodeObject, co_code_adaptive));
    printf("bytecode: Bytecode::Inline {\n");
    SHOW("first_traceable", offsetof(PyCodeObject, _co_firsttraceable));
#else
    SHOW("name", offsetof(PyCodeObject, co_name));
    SHOW("size", sizeof(PyCodeObject));
    printf("bytecode: Bytecode::Separate {\n");
    SHOW("object", offsetof(PyCodeObject, co_code));
#endif
    printf("},\n},\n");
}

int main(void) {
    printf("Layout {\n");
    SHOW("minor", PY_MINOR_VERSION);
    print_threads();
    print_frames();
    print_code();
    printf("objects: ObjectLayout {\n");
    SHOW("kind", offsetof(PyObject, ob_type));
    SHOW("length", offsetof(PyVarObject, ob_size));
    SHOW("bytes_data", offsetof(PyBytesObject, ob_sval));
    SHOW("string_state", offsetof(PyASCIIObject, state));
    SHOW("ascii_data", sizeof(PyASCIIObject));
    SHOW("wide_data", sizeof(PyCompactUnicodeObject));
    printf("},\n},\n");
    return 0;
}

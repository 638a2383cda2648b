
; What Python gives to a model as the `%Host` of tape.ll. It is compiled with entry.ll.
;
; A model runs without the GIL. An exception that is raised here stays set until its call returns.

@two_sizes_format = private constant [3 x i8] c"nn\00"
declare i32 @PyErr_CheckSignals()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)

; The context is a Python function of the block and the bytes.
define i64 @grow_block(ptr %context, i64 %block, i64 %bytes) nounwind {
  %state = call i32 @PyGILState_Ensure()
  %answer = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %context, ptr @two_sizes_format,
                                                            i64 %block, i64 %bytes)
  call void @Py_DecRef(ptr %answer)
  call void @PyGILState_Release(i32 %state)
  %has.grown = icmp ne ptr %answer, null
  %result = zext i1 %has.grown to i64
  ret i64 %result
}

define i64 @is_interrupted(ptr %context) nounwind {
  %state = call i32 @PyGILState_Ensure()
  %error = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  %result = sext i32 %error to i64
  ret i64 %result
}

; Calls a pipeline's steps. It is entered with the GIL, so that ctypes raises what is set after it.
define i64 @released(ptr %steps, ptr %table, ptr %frame, ptr %times) nounwind {
  %thread = call ptr @PyEval_SaveThread()
  %failed = call i64 %steps(ptr %table, ptr %frame, ptr %times)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i64 %failed
}

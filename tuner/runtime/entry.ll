; The one Python entry of every kernel. entry.py fills in the names that start with a dollar sign.
;
; `self` is a tuple of a %Plan (as bytes) and two Python functions: one that gets every call that
; is not plainly right, and one that raises the error for a kernel's result.

%Argument = type { ptr, i64, i64, ptr }     ; dtype, rank, bytes, shape; a bound one has its data
%Plan = type { ptr, i64, i64, i64, i64, [0 x %Argument] }
                                            ; function, inputs, outputs, bound, workspace bytes
%Array = type { [$type_offset x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32 }
                                            ; NumPy's: type, data, rank, shape, strides, base,
                                            ; dtype, flags

@workspace_key = internal global i32 0

; entry.py gives these their addresses when the code is loaded.
@python.ndarray = external global i8
@python.tuple = external global i8
@python.memory_error = external global i8
@python.lend = external global i8
@python.out = external global i8
@python.uint8 = external global i8
declare ptr @numpy.new_from_descr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @numpy.set_base_object(ptr, ptr)
declare void @pool.parallel_for(ptr, ptr, i64, i64)

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyErr_Format(ptr, ptr, ...)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_setspecific(i32, ptr)

@int_format = private constant [2 x i8] c"i\00"
@size_format = private constant [2 x i8] c"n\00"
@no_workspace = private constant [44 x i8] c"cannot allocate %zd bytes of kernel scratch\00"

define i32 @start() nounwind {
  %error = call i32 @pthread_key_create(ptr @workspace_key, ptr @free)
  ret i32 %error
}

; METH_FASTCALL | METH_KEYWORDS
define ptr @call(ptr %self, ptr %args, i64 %given, ptr %keywords) nounwind {
entry:
  %plan.object = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %plan = call ptr @PyBytes_AsString(ptr %plan.object)
  %inputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 1
  %outputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 2
  %bound.at = getelementptr %Plan, ptr %plan, i64 0, i32 3
  %specs = getelementptr %Plan, ptr %plan, i64 0, i32 5
  %inputs = load i64, ptr %inputs.at
  %outputs = load i64, ptr %outputs.at
  %bound = load i64, ptr %bound.at
  %passed = add i64 %inputs, %outputs
  %total = add i64 %passed, %bound
  %data = alloca ptr, i64 %total
  %counted = icmp eq i64 %given, %inputs
  br i1 %counted, label %next_input, label %slow
next_input:
  %i = phi i64 [0, %entry], [%i.next, %input]
  %more.inputs = icmp ult i64 %i, %inputs
  br i1 %more.inputs, label %input, label %find_out
input:
  %input.at = getelementptr ptr, ptr %args, i64 %i
  %input.object = load ptr, ptr %input.at
  %readable = call i1 @take(ptr %input.object, ptr %specs, ptr %data, i64 %i, i32 $readable)
  %i.next = add i64 %i, 1
  br i1 %readable, label %next_input, label %slow
find_out:
  %plain = icmp eq ptr %keywords, null
  br i1 %plain, label %allocate, label %keyword
keyword:
  %keyword.count = call i64 @PyTuple_Size(ptr %keywords)
  %one.keyword = icmp eq i64 %keyword.count, 1
  br i1 %one.keyword, label %keyword_name, label %slow
keyword_name:
  %name = call ptr @PyTuple_GetItem(ptr %keywords, i64 0)
  %is.out = icmp eq ptr %name, @python.out
  br i1 %is.out, label %given_out, label %slow
given_out:
  %out.at = getelementptr ptr, ptr %args, i64 %given
  %out = load ptr, ptr %out.at
  %writable = call i1 @take_out(ptr %out, ptr %specs, ptr %data, i64 %inputs, i64 %outputs)
  br i1 %writable, label %reuse, label %slow
reuse:
  call void @Py_IncRef(ptr %out)
  br label %ready
allocate:
  %fresh = call ptr @new_outputs(ptr %specs, ptr %data, i64 %inputs, i64 %outputs)
  %no.memory = icmp eq ptr %fresh, null
  br i1 %no.memory, label %failed, label %ready
ready:
  %result = phi ptr [%out, %reuse], [%fresh, %allocate]
  br label %next_bound
next_bound:
  %b = phi i64 [%passed, %ready], [%b.next, %bind]
  %more.bound = icmp ult i64 %b, %total
  br i1 %more.bound, label %bind, label %launch
bind:
  %constant.at = getelementptr %Argument, ptr %specs, i64 %b, i32 3
  %constant = load ptr, ptr %constant.at
  %slot = getelementptr ptr, ptr %data, i64 %b
  store ptr %constant, ptr %slot
  %b.next = add i64 %b, 1
  br label %next_bound
launch:
  %succeeded = call i1 @run(ptr %self, ptr %plan, ptr %data)
  br i1 %succeeded, label %done, label %discard
done:
  ret ptr %result
discard:
  call void @Py_DecRef(ptr %result)
  br label %failed
failed:
  ret ptr null
slow:
  %fallback = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %answer = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %args, i64 %given, ptr %keywords)
  ret ptr %answer
}

; Runs the kernel without the GIL. False means that an exception is set.
define internal i1 @run(ptr %self, ptr %plan, ptr %data) nounwind {
entry:
  %function = load ptr, ptr %plan
  %bytes.at = getelementptr %Plan, ptr %plan, i64 0, i32 4
  %bytes = load i64, ptr %bytes.at
  %block = call ptr @workspace(i64 %bytes)
  %no.memory = icmp eq ptr %block, null
  br i1 %no.memory, label %exhausted, label %launch
launch:
  %workspace = getelementptr i8, ptr %block, i64 64
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %function(ptr %data, ptr %workspace, ptr @pool.parallel_for)
  %huge = icmp ugt i64 %bytes, $retained_bytes
  br i1 %huge, label %give_back, label %resume
give_back:
  call void @drop_workspace(ptr %block)
  br label %resume
resume:
  call void @PyEval_RestoreThread(ptr %thread)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %raise
done:
  ret i1 true
raise:
  %fail = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %fail, ptr @int_format, i32 %status)
  ret i1 false
exhausted:
  call ptr (ptr, ptr, ...) @PyErr_Format(ptr @python.memory_error, ptr @no_workspace, i64 %bytes)
  ret i1 false
}

; This thread's block, or null: 64 bytes that hold its capacity, then at least `bytes`.
define internal ptr @workspace(i64 %bytes) nounwind {
entry:
  %new.at = alloca ptr
  %key = load i32, ptr @workspace_key
  %old = call ptr @pthread_getspecific(i32 %key)
  %none = icmp eq ptr %old, null
  br i1 %none, label %replace, label %measure
measure:
  %capacity = load i64, ptr %old
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %keep, label %replace
keep:
  ret ptr %old
replace:
  call void @drop_workspace(ptr %old)
  %large = icmp uge i64 %bytes, $half_huge_page
  %alignment = select i1 %large, i64 $huge_page, i64 64
  %with.header = add i64 %bytes, 63
  %padded = add i64 %with.header, %alignment
  %mask = sub i64 0, %alignment
  %size = and i64 %padded, %mask
  %error = call i32 @posix_memalign(ptr %new.at, i64 %alignment, i64 %size)
  %allocated = icmp eq i32 %error, 0
  br i1 %allocated, label %inspect, label %failed
inspect:
  %new = load ptr, ptr %new.at
  br i1 %large, label %advise, label %remember
advise:
  call i32 @madvise(ptr %new, i64 %size, i32 14) ; MADV_HUGEPAGE
  br label %remember
remember:
  store i64 %bytes, ptr %new
  call i32 @pthread_setspecific(i32 %key, ptr %new)
  ret ptr %new
failed:
  ret ptr null
}

define internal void @drop_workspace(ptr %block) nounwind {
  %key = load i32, ptr @workspace_key
  call i32 @pthread_setspecific(i32 %key, ptr null)
  call void @free(ptr %block)
  ret void
}

; If `object` is a plain array that is right for argument `n`, notes its data and returns true.
define internal i1 @take(ptr %object, ptr %specs, ptr %data, i64 %n, i32 %needs) nounwind {
entry:
  %type.at = getelementptr %Array, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, @python.ndarray
  br i1 %is.array, label %fields, label %no
fields:
  %rank.at = getelementptr %Array, ptr %object, i64 0, i32 3
  %shape.at = getelementptr %Array, ptr %object, i64 0, i32 4
  %dtype.at = getelementptr %Array, ptr %object, i64 0, i32 7
  %flags.at = getelementptr %Array, ptr %object, i64 0, i32 8
  %rank.narrow = load i32, ptr %rank.at
  %rank = zext i32 %rank.narrow to i64
  %shape = load ptr, ptr %shape.at
  %dtype = load ptr, ptr %dtype.at
  %flags = load i32, ptr %flags.at
  %spec.at = getelementptr %Argument, ptr %specs, i64 %n
  %spec = load %Argument, ptr %spec.at
  %want.dtype = extractvalue %Argument %spec, 0
  %want.rank = extractvalue %Argument %spec, 1
  %want.shape = extractvalue %Argument %spec, 3
  %has = and i32 %flags, %needs
  %flags.ok = icmp eq i32 %has, %needs
  %dtype.ok = icmp eq ptr %dtype, %want.dtype
  %rank.ok = icmp eq i64 %rank, %want.rank
  %kind.ok = and i1 %flags.ok, %dtype.ok
  %ok = and i1 %kind.ok, %rank.ok
  br i1 %ok, label %next_axis, label %no
next_axis:
  %axis = phi i64 [0, %fields], [%axis.next, %compare]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %compare, label %yes
compare:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %want.at = getelementptr i64, ptr %want.shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %want = load i64, ptr %want.at
  %same = icmp eq i64 %extent, %want
  %axis.next = add i64 %axis, 1
  br i1 %same, label %next_axis, label %no
yes:
  %first = call ptr @data_of(ptr %object)
  %slot = getelementptr ptr, ptr %data, i64 %n
  store ptr %first, ptr %slot
  ret i1 true
no:
  ret i1 false
}

; The same for `out=`: an array for one output, a tuple for several, none overlapping anything.
define internal i1 @take_out(ptr %out, ptr %specs, ptr %data, i64 %first, i64 %count) nounwind {
entry:
  %single = icmp eq i64 %count, 1
  br i1 %single, label %alone, label %several
alone:
  %fine = call i1 @take_written(ptr %out, ptr %specs, ptr %data, i64 %first)
  ret i1 %fine
several:
  %type.at = getelementptr %Array, ptr %out, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is.tuple = icmp eq ptr %type, @python.tuple
  br i1 %is.tuple, label %length, label %no
length:
  %size = call i64 @PyTuple_Size(ptr %out)
  %counted = icmp eq i64 %size, %count
  br i1 %counted, label %next, label %no
next:
  %i = phi i64 [0, %length], [%i.next, %item]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %item, label %yes
item:
  %object = call ptr @PyTuple_GetItem(ptr %out, i64 %i)
  %n = add i64 %first, %i
  %ok = call i1 @take_written(ptr %object, ptr %specs, ptr %data, i64 %n)
  %i.next = add i64 %i, 1
  br i1 %ok, label %next, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

define internal i1 @take_written(ptr %object, ptr %specs, ptr %data, i64 %n) nounwind {
entry:
  %ok = call i1 @take(ptr %object, ptr %specs, ptr %data, i64 %n, i32 $writable)
  br i1 %ok, label %own, label %no
own:
  %span = call { i64, i64 } @span(ptr %specs, ptr %data, i64 %n)
  %begin = extractvalue { i64, i64 } %span, 0
  %end = extractvalue { i64, i64 } %span, 1
  br label %next
next:
  %i = phi i64 [0, %own], [%i.next, %compare]
  %more = icmp ult i64 %i, %n
  br i1 %more, label %compare, label %yes
compare:
  %other = call { i64, i64 } @span(ptr %specs, ptr %data, i64 %i)
  %other.begin = extractvalue { i64, i64 } %other, 0
  %other.end = extractvalue { i64, i64 } %other, 1
  %low = call i64 @llvm.umax.i64(i64 %begin, i64 %other.begin)
  %high = call i64 @llvm.umin.i64(i64 %end, i64 %other.end)
  %overlap = icmp ult i64 %low, %high
  %i.next = add i64 %i, 1
  br i1 %overlap, label %no, label %next
yes:
  ret i1 true
no:
  ret i1 false
}

define internal { i64, i64 } @span(ptr %specs, ptr %data, i64 %n) nounwind {
  %begin.at = getelementptr ptr, ptr %data, i64 %n
  %bytes.at = getelementptr %Argument, ptr %specs, i64 %n, i32 2
  %begin = load i64, ptr %begin.at
  %bytes = load i64, ptr %bytes.at
  %end = add i64 %begin, %bytes
  %half = insertvalue { i64, i64 } poison, i64 %begin, 0
  %span = insertvalue { i64, i64 } %half, i64 %end, 1
  ret { i64, i64 } %span
}

; A new array for one output, a tuple for several, or null.
define internal ptr @new_outputs(ptr %specs, ptr %data, i64 %first, i64 %count) nounwind {
entry:
  %single = icmp eq i64 %count, 1
  br i1 %single, label %alone, label %several
alone:
  %only = call ptr @new_output(ptr %specs, ptr %data, i64 %first)
  ret ptr %only
several:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %failed, label %next
next:
  %i = phi i64 [0, %several], [%i.next, %keep]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %item, label %done
item:
  %n = add i64 %first, %i
  %array = call ptr @new_output(ptr %specs, ptr %data, i64 %n)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %failed, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %array)
  %i.next = add i64 %i, 1
  br label %next
done:
  ret ptr %tuple
failed:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
}

; NumPy aligns to 16 bytes only, so a large output is a view into a block that is a little longer.
define internal ptr @new_output(ptr %specs, ptr %data, i64 %n) nounwind {
entry:
  %length.at = alloca i64
  %spec.at = getelementptr %Argument, ptr %specs, i64 %n
  %spec = load %Argument, ptr %spec.at
  %dtype = extractvalue %Argument %spec, 0
  %rank = extractvalue %Argument %spec, 1
  %bytes = extractvalue %Argument %spec, 2
  %shape = extractvalue %Argument %spec, 3
  %small = icmp ult i64 %bytes, $aligned_from_bytes
  br i1 %small, label %plain, label %reserve
plain:
  %owner = call ptr @new_array(ptr %dtype, i64 %rank, ptr %shape, ptr null)
  %no.owner = icmp eq ptr %owner, null
  br i1 %no.owner, label %failed, label %done
reserve:
  %vast = icmp uge i64 %bytes, $recycled_from_bytes
  br i1 %vast, label %borrow, label %create
borrow:
  %lent = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr @python.lend, ptr @size_format,
                                                          i64 %bytes)
  br label %reserved
create:
  %length = add i64 %bytes, 64
  store i64 %length, ptr %length.at
  %created = call ptr @new_array(ptr @python.uint8, i64 1, ptr %length.at, ptr null)
  br label %reserved
reserved:
  %block = phi ptr [%lent, %borrow], [%created, %create]
  %no.block = icmp eq ptr %block, null
  br i1 %no.block, label %failed, label %carve
carve:
  %start = call ptr @data_of(ptr %block)
  %past = getelementptr i8, ptr %start, i64 63
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  %view = call ptr @new_array(ptr %dtype, i64 %rank, ptr %shape, ptr %aligned)
  %no.view = icmp eq ptr %view, null
  br i1 %no.view, label %release, label %adopt
adopt:                                      ; This cannot fail for a new view of a new block.
  call i32 @numpy.set_base_object(ptr %view, ptr %block)
  br label %done
done:
  %array = phi ptr [%owner, %plain], [%view, %adopt]
  %first = call ptr @data_of(ptr %array)
  %slot = getelementptr ptr, ptr %data, i64 %n
  store ptr %first, ptr %slot
  ret ptr %array
release:
  call void @Py_DecRef(ptr %block)
  br label %failed
failed:
  ret ptr null
}

define internal ptr @new_array(ptr %dtype, i64 %rank, ptr %shape, ptr %memory) nounwind {
  call void @Py_IncRef(ptr %dtype)
  %narrow = trunc i64 %rank to i32
  %own = icmp eq ptr %memory, null
  %flags = select i1 %own, i32 0, i32 $writable
  %array = call ptr @numpy.new_from_descr(ptr @python.ndarray, ptr %dtype, i32 %narrow, ptr %shape,
                                          ptr null, ptr %memory, i32 %flags, ptr null)
  ret ptr %array
}

define internal ptr @data_of(ptr %array) nounwind {
  %at = getelementptr %Array, ptr %array, i64 0, i32 2
  %data = load ptr, ptr %at
  ret ptr %data
}

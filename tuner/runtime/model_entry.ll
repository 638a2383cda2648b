; The Python entry of every model. It is compiled with entry.ll, whose functions it uses.
;
; Registers 0, 1 and 2 of a frame hold the arena's address, its size, and the key of the call's kind.
; Register 5 holds the host's address.

%Port = type { ptr, ptr, i64, i64, i64, i64, i64, i64 }
                                            ; name, dtype, rank; the registers of its shape, its
                                            ; bytes and its address; the port that it may
                                            ; overwrite, or else its own number; whether it is late
%Model = type { ptr, i64, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, [0 x %Port] }
                                            ; as serving/entry.py lists them

@python.none = external global i8
@python.reallocate = external global i8
@object_format = private constant [2 x i8] c"O\00"
@pair_format = private constant [3 x i8] c"OO\00"
declare i64 @tape.run(ptr, ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare ptr @PyDict_New()
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare i64 @PyDict_Size(ptr)
declare ptr @PyErr_Occurred()
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare i32 @PySet_Contains(ptr, ptr)

; Takes a dict of inputs, a dict of some outputs, and `outputs.allocator`'s value. Returns a dict of
; all outputs, or None if the call is not plainly right or is the first of its kind.
define ptr @call_model(ptr %self, ptr %args, i64 %given, ptr %keywords) nounwind {
entry:
  %model.object = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %model = call ptr @PyBytes_AsString(ptr %model.object)
  %head = load %Model, ptr %model
  %start = extractvalue %Model %head, 0
  %frame.bytes = extractvalue %Model %head, 1
  %sizing = extractvalue %Model %head, 2
  %advancing = extractvalue %Model %head, 4
  %known = extractvalue %Model %head, 7
  %inputs = extractvalue %Model %head, 10
  %total = extractvalue %Model %head, 11
  %ports = getelementptr %Model, ptr %model, i64 0, i32 12
  %frame = alloca i8, i64 %frame.bytes, align 8
  %specs = alloca %Argument, i64 %total
  %data = alloca ptr, i64 %total
  call void @llvm.memcpy.p0.p0.i64(ptr %frame, ptr %start, i64 %frame.bytes, i1 false)
  %arrays = load ptr, ptr %args
  %count = call i64 @PyDict_Size(ptr %arrays)
  %counted = icmp eq i64 %count, %inputs
  %results = call ptr @PyDict_New()
  %has.results = icmp ne ptr %results, null
  %may.start = and i1 %counted, %has.results
  br i1 %may.start, label %next_input, label %decline
next_input:
  %i = phi i64 [0, %entry], [%i.next, %input]
  %more.inputs = icmp ult i64 %i, %inputs
  br i1 %more.inputs, label %input, label %size
input:
  %input.port = getelementptr %Port, ptr %ports, i64 %i
  %readable = call i1 @read_shape(ptr %input.port, ptr %arrays, ptr %frame)
  %i.next = add i64 %i, 1
  br i1 %readable, label %next_input, label %decline
size:
  %sized = call i64 @tape.run(ptr %sizing, ptr %frame)
  %fits = icmp ne i64 %sized, 0
  %key.at = getelementptr i64, ptr %frame, i64 2
  %key.word = load i64, ptr %key.at
  %key = call ptr @PyLong_FromLongLong(i64 %key.word)
  %has.key = icmp ne ptr %key, null
  br i1 %has.key, label %recognise, label %decline
recognise:
  %found = call i32 @PySet_Contains(ptr %known, ptr %key)
  call void @Py_DecRef(ptr %key)
  %is.known = icmp eq i32 %found, 1
  %is.usual = and i1 %fits, %is.known
  br i1 %is.usual, label %next_port, label %decline
next_port:
  %n = phi i64 [0, %recognise], [%n.next, %connect]
  %more.ports = icmp ult i64 %n, %total
  br i1 %more.ports, label %connect, label %launch
connect:
  %port = getelementptr %Port, ptr %ports, i64 %n
  %is.input = icmp ult i64 %n, %inputs
  %connected = call i1 @connect_port(ptr %port, i1 %is.input, ptr %args, ptr %results, ptr %frame,
                                     ptr %specs, ptr %data, i64 %n, i1 false)
  %n.next = add i64 %n, 1
  br i1 %connected, label %next_port, label %decline
launch:
  %succeeded = call i1 @run_steps(ptr %model, ptr %frame, ptr %args, ptr %results, ptr %specs,
                                  ptr %data)
  br i1 %succeeded, label %inspect, label %decline
inspect:
  %has.state = icmp ne ptr %advancing, null
  br i1 %has.state, label %advance, label %done
advance:
  call i64 @tape.run(ptr %advancing, ptr %frame)
  call void @llvm.memcpy.p0.p0.i64(ptr %start, ptr %frame, i64 %frame.bytes, i1 false)
  br label %done
done:
  ret ptr %results
decline:
  call void @Py_DecRef(ptr %results)
  %error = call ptr @PyErr_Occurred()
  %is.quiet = icmp eq ptr %error, null
  %answer = select i1 %is.quiet, ptr @python.none, ptr null
  call void @Py_IncRef(ptr %answer)
  ret ptr %answer
}

; If this input is an array of the right rank, puts its shape into the frame and returns true.
define internal i1 @read_shape(ptr %port.at, ptr %arrays, ptr %frame) nounwind {
entry:
  %port = load %Port, ptr %port.at
  %name = extractvalue %Port %port, 0
  %object = call ptr @PyDict_GetItem(ptr %arrays, ptr %name)
  %is.missing = icmp eq ptr %object, null
  br i1 %is.missing, label %no, label %type
type:
  %type.at = getelementptr %Array, ptr %object, i64 0, i32 1
  %own.type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %own.type, @python.ndarray
  br i1 %is.array, label %fields, label %no
fields:
  %array = load %Array, ptr %object
  %rank.narrow = extractvalue %Array %array, 3
  %rank = zext i32 %rank.narrow to i64
  %want.rank = extractvalue %Port %port, 2
  %rank.ok = icmp eq i64 %rank, %want.rank
  br i1 %rank.ok, label %copy, label %no
copy:
  %shape = extractvalue %Array %array, 4
  %register = extractvalue %Port %port, 3
  %into = getelementptr i64, ptr %frame, i64 %register
  %bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %into, ptr %shape, i64 %bytes, i1 false)
  ret i1 true
no:
  ret i1 false
}

; Puts the address of argument %n into the frame. An output that is not given is made. One that
; is late only takes its place among the results, until the steps have run.
define internal i1 @connect_port(ptr %port.at, i1 %is.input, ptr %args, ptr %results, ptr %frame,
                                 ptr %specs, ptr %data, i64 %n, i1 %has.run) nounwind {
entry:
  %port = load %Port, ptr %port.at
  %late.word = extractvalue %Port %port, 7
  %is.late = icmp ne i64 %late.word, 0
  %waits = xor i1 %is.late, %has.run
  br i1 %waits, label %wait, label %describe
wait:
  %late.name = extractvalue %Port %port, 0
  %nowhere = getelementptr ptr, ptr %data, i64 %n
  %no.bytes = getelementptr %Argument, ptr %specs, i64 %n, i32 2
  store ptr null, ptr %nowhere
  store i64 0, ptr %no.bytes
  %refusal = call i32 @PyDict_SetItem(ptr %results, ptr %late.name, ptr @python.none)
  %has.place = icmp eq i32 %refusal, 0
  ret i1 %has.place
describe:
  %name = extractvalue %Port %port, 0
  %dtype = extractvalue %Port %port, 1
  %rank = extractvalue %Port %port, 2
  %shape.register = extractvalue %Port %port, 3
  %bytes.register = extractvalue %Port %port, 4
  %address.register = extractvalue %Port %port, 5
  %shape = getelementptr i64, ptr %frame, i64 %shape.register
  %bytes.at = getelementptr i64, ptr %frame, i64 %bytes.register
  %address.at = getelementptr i64, ptr %frame, i64 %address.register
  %bytes = load i64, ptr %bytes.at
  %spec.0 = insertvalue %Argument poison, ptr %dtype, 0
  %spec.1 = insertvalue %Argument %spec.0, i64 %rank, 1
  %spec.2 = insertvalue %Argument %spec.1, i64 %bytes, 2
  %spec = insertvalue %Argument %spec.2, ptr %shape, 3
  %spec.at = getelementptr %Argument, ptr %specs, i64 %n
  store %Argument %spec, ptr %spec.at
  %passed = load { ptr, ptr, ptr }, ptr %args
  %inputs = extractvalue { ptr, ptr, ptr } %passed, 0
  %out = extractvalue { ptr, ptr, ptr } %passed, 1
  %allocator = extractvalue { ptr, ptr, ptr } %passed, 2
  %arrays = select i1 %is.input, ptr %inputs, ptr %out
  %given = call ptr @PyDict_GetItem(ptr %arrays, ptr %name)
  br i1 %is.input, label %input, label %output
input:
  %readable = call i1 @take(ptr %given, ptr %specs, ptr %data, i64 %n, i32 $readable)
  br i1 %readable, label %note, label %no
output:
  %is.new = icmp eq ptr %given, null
  br i1 %is.new, label %make, label %check
check:
  %overwritten = extractvalue %Port %port, 6
  call void @excuse(ptr %given, ptr %specs, ptr %data, i64 %n, i64 %overwritten)
  %writable = call i1 @take_written(ptr %given, ptr %specs, ptr %data, i64 %n)
  br i1 %writable, label %borrow, label %no
borrow:
  call void @Py_IncRef(ptr %given)
  br label %inspect
make:
  %made = call ptr @new_output(ptr %specs, ptr %data, i64 %n)
  %has.made = icmp ne ptr %made, null
  %has.allocator = icmp ne ptr %allocator, @python.none
  %moves = and i1 %has.made, %has.allocator
  br i1 %moves, label %move, label %inspect
move:
  %moved = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr @python.reallocate,
                                                           ptr @object_format, ptr %made)
  call void @Py_DecRef(ptr %made)
  br label %inspect
inspect:
  %result = phi ptr [%given, %borrow], [%made, %make], [%moved, %move]
  %no.result = icmp eq ptr %result, null
  br i1 %no.result, label %no, label %keep
keep:
  %error = call i32 @PyDict_SetItem(ptr %results, ptr %name, ptr %result)
  call void @Py_DecRef(ptr %result)
  %is.kept = icmp eq i32 %error, 0
  br i1 %is.kept, label %note, label %no
note:
  %array = phi ptr [%given, %input], [%result, %keep]
  %first = call ptr @data_of(ptr %array)
  %slot = getelementptr ptr, ptr %data, i64 %n
  store ptr %first, ptr %slot
  store ptr %first, ptr %address.at
  ret i1 true
no:
  ret i1 false
}

; If output %n lies exactly where the input %m does, that no longer counts as an overlap.
define internal void @excuse(ptr %given, ptr %specs, ptr %data, i64 %n, i64 %m) nounwind {
entry:
  %may = icmp ult i64 %m, %n
  br i1 %may, label %look, label %done
look:
  %fits = call i1 @take(ptr %given, ptr %specs, ptr %data, i64 %n, i32 $writable)
  br i1 %fits, label %compare, label %done
compare:
  %own.at = getelementptr ptr, ptr %data, i64 %n
  %other.at = getelementptr ptr, ptr %data, i64 %m
  %own = load ptr, ptr %own.at
  %other = load ptr, ptr %other.at
  %same = icmp eq ptr %own, %other
  br i1 %same, label %forget, label %done
forget:
  %bytes.at = getelementptr %Argument, ptr %specs, i64 %m, i32 2
  store i64 0, ptr %bytes.at
  br label %done
done:
  ret void
}

; Runs them without the GIL, in an arena that it borrows from Python. A call that raises an
; exception does not give that back, since it may have filled all memory.
define internal i1 @run_steps(ptr %model, ptr %frame, ptr %args, ptr %results, ptr %specs,
                              ptr %data) nounwind {
entry:
  %head = load %Model, ptr %model
  %placing = extractvalue %Model %head, 3
  %steps = extractvalue %Model %head, 5
  %table = extractvalue %Model %head, 6
  %lend = extractvalue %Model %head, 8
  %give.back = extractvalue %Model %head, 9
  %size.at = getelementptr i64, ptr %frame, i64 1
  %size = load i64, ptr %size.at
  %lease = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %lend, ptr @size_format, i64 %size)
  %no.memory = icmp eq ptr %lease, null
  br i1 %no.memory, label %no, label %launch
launch:
  %arena.object = call ptr @PyTuple_GetItem(ptr %lease, i64 0)
  %owner = call ptr @PyTuple_GetItem(ptr %lease, i64 1)
  %arena = call i64 @PyLong_AsLongLong(ptr %arena.object)
  store i64 %arena, ptr %frame
  %host.object = call ptr @PyTuple_GetItem(ptr %lease, i64 2)
  %host = call i64 @PyLong_AsLongLong(ptr %host.object)
  %host.at = getelementptr i64, ptr %frame, i64 5
  store i64 %host, ptr %host.at
  %thread = call ptr @PyEval_SaveThread()
  call i64 @tape.run(ptr %placing, ptr %frame)
  %failed = call i64 %steps(ptr %table, ptr %frame, ptr null)
  call void @PyEval_RestoreThread(ptr %thread)
  %all.ran = icmp slt i64 %failed, 0
  %has.heap = icmp ne i64 %host, 0
  %may.fetch = and i1 %all.ran, %has.heap
  br i1 %may.fetch, label %fetch, label %inspect
fetch:
  %fetched = call i1 @fetch_late(ptr %model, ptr %frame, ptr %args, ptr %results, ptr %specs,
                                 ptr %data)
  br label %inspect
inspect:
  %is.whole = phi i1 [%all.ran, %launch], [%fetched, %fetch]
  %error = call ptr @PyErr_Occurred()
  %is.quiet = icmp eq ptr %error, null
  br i1 %is.quiet, label %return, label %drop
drop:
  call void @Py_DecRef(ptr %lease)
  br label %no
return:
  %answer = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %give.back, ptr @pair_format,
                                                            ptr @python.none, ptr %owner)
  call void @Py_DecRef(ptr %answer)
  call void @Py_DecRef(ptr %lease)
  %is.back = icmp ne ptr %answer, null
  %fine = and i1 %is.back, %is.whole
  ret i1 %fine
no:
  ret i1 false
}

; Copies the late outputs out of the heap.
define internal i1 @fetch_late(ptr %model, ptr %frame, ptr %args, ptr %results, ptr %specs,
                               ptr %data) nounwind {
entry:
  %head = load %Model, ptr %model
  %inputs = extractvalue %Model %head, 10
  %total = extractvalue %Model %head, 11
  br label %next
next:
  %n = phi i64 [%inputs, %entry], [%n.next, %look], [%n.next, %copy]
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n, %total
  br i1 %more, label %look, label %done
look:
  %port.at = getelementptr %Model, ptr %model, i64 0, i32 12, i64 %n
  %port = load %Port, ptr %port.at
  %late.word = extractvalue %Port %port, 7
  %is.late = icmp ne i64 %late.word, 0
  br i1 %is.late, label %connect, label %next
connect:
  %bytes.register = extractvalue %Port %port, 4
  %address.register = extractvalue %Port %port, 5
  %bytes.at = getelementptr i64, ptr %frame, i64 %bytes.register
  %address.at = getelementptr i64, ptr %frame, i64 %address.register
  %source = load ptr, ptr %address.at
  %connected = call i1 @connect_port(ptr %port.at, i1 false, ptr %args, ptr %results, ptr %frame,
                                     ptr %specs, ptr %data, i64 %n, i1 true)
  br i1 %connected, label %copy, label %done
copy:
  %target = load ptr, ptr %address.at
  %bytes = load i64, ptr %bytes.at
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  br label %next
done:
  %fine = phi i1 [true, %next], [false, %connect]
  ret i1 %fine
}

; Loops that call kernels with no Python between them.
;
; A record is words: a kernel's function; how many buffers, constants and dimensions it has; the
; register of each buffer's address; each constant's address; the register of each dimension.

; A `Step`: where the addresses of its variants' records are, the registers of its choice and of its
; repeats, its tapes `first` and `each`, which may be null, and the register and target of its jump.
; A step that has no jump has the next one as its target.
%Step = type { ptr, i64, i64, ptr, ptr, i64, i64 }
; How many steps there are, the pool's function, the tapes', the most threads to use, and the
; nanoseconds that the last call took
%Table = type { i64, ptr, ptr, i64, i64, [0 x %Step] }

declare i32 @clock_gettime(i32, ptr)
declare i64 @pool.arrive(i64)
declare void @pool.queue(i64, i64)
declare void @pool.leave(i64)

; Runs the steps. Returns the position of the one that fails, or -1. Unless %times is null, each
; step adds its nanoseconds there.
define i64 @steps(ptr %table, ptr %frame, ptr %times) nounwind {
  %head = load %Table, ptr %table
  %threads = extractvalue %Table %head, 3
  %lane = call i64 @pool.arrive(i64 %threads)
  %last.at = getelementptr %Table, ptr %table, i64 0, i32 4
  %last = load atomic i64, ptr %last.at monotonic, align 8
  %is.long = icmp ugt i64 %last, 2000000     ; A shorter call mostly ends within its time slice.
  br i1 %is.long, label %wait, label %run
wait:
  %patience = mul i64 %last, 3
  call void @pool.queue(i64 %lane, i64 %patience)
  br label %run
run:
  %start = call i64 @now()
  %failed = call i64 @follow(ptr %table, ptr %frame, ptr %times)
  %stop = call i64 @now()
  %taken = sub i64 %stop, %start
  store atomic i64 %taken, ptr %last.at monotonic, align 8
  call void @pool.leave(i64 %lane)
  ret i64 %failed
}

define internal i64 @follow(ptr %table, ptr %frame, ptr %times) nounwind {
entry:
  %count = load i64, ptr %table
  %untimed = icmp eq ptr %times, null
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %advance]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %choose, label %finished
choose:
  br i1 %untimed, label %run, label %start
run:
  %fine = call i1 @turns(ptr %table, i64 %i, ptr %frame)
  br i1 %fine, label %advance, label %failed
start:
  %before = call i64 @now()
  %well = call i1 @turns(ptr %table, i64 %i, ptr %frame)
  br i1 %well, label %stop, label %failed
stop:
  %after = call i64 @now()
  %taken = sub i64 %after, %before
  %time.at = getelementptr i64, ptr %times, i64 %i
  %earlier = load i64, ptr %time.at
  %total = add i64 %earlier, %taken
  store i64 %total, ptr %time.at
  br label %advance
advance:
  %step.at = getelementptr %Table, ptr %table, i64 0, i32 5, i64 %i
  %step = load %Step, ptr %step.at
  %condition.register = extractvalue %Step %step, 5
  %target = extractvalue %Step %step, 6
  %condition.at = getelementptr i64, ptr %frame, i64 %condition.register
  %condition = load i64, ptr %condition.at
  %stays = icmp sgt i64 %condition, 0
  %following = add i64 %i, 1
  %i.next = select i1 %stays, i64 %following, i64 %target
  br label %next
failed:
  ret i64 %i
finished:
  ret i64 -1
}

; Registers 3 and 4 are `WORKSPACE` and `TURN`.
define internal i1 @turns(ptr %table, i64 %i, ptr %frame) nounwind {
entry:
  %head = load %Table, ptr %table
  %parallel_for = extractvalue %Table %head, 1
  %run.tape = extractvalue %Table %head, 2
  %step.at = getelementptr %Table, ptr %table, i64 0, i32 5, i64 %i
  %step = load %Step, ptr %step.at
  %records = extractvalue %Step %step, 0
  %choice.register = extractvalue %Step %step, 1
  %repeats.register = extractvalue %Step %step, 2
  %first = extractvalue %Step %step, 3
  %each = extractvalue %Step %step, 4
  %choice.at = getelementptr i64, ptr %frame, i64 %choice.register
  %repeats.at = getelementptr i64, ptr %frame, i64 %repeats.register
  %workspace.at = getelementptr i64, ptr %frame, i64 3
  %turn.at = getelementptr i64, ptr %frame, i64 4
  %started = call i1 @tape(ptr %run.tape, ptr %first, ptr %frame)
  %repeats = load i64, ptr %repeats.at
  %workspace = load ptr, ptr %workspace.at
  br label %next
next:
  %turn = phi i64 [0, %entry], [%turn.next, %call]
  %fine = phi i1 [%started, %entry], [%succeeded, %call]
  %more = icmp slt i64 %turn, %repeats
  %goes.on = and i1 %fine, %more
  br i1 %goes.on, label %prepare, label %done
prepare:
  store i64 %turn, ptr %turn.at
  %prepared = call i1 @tape(ptr %run.tape, ptr %each, ptr %frame)
  br i1 %prepared, label %call, label %done
call:
  %choice = load i64, ptr %choice.at
  %record.at = getelementptr ptr, ptr %records, i64 %choice
  %record = load ptr, ptr %record.at
  %succeeded = call i1 @step(ptr %record, ptr %frame, ptr %workspace, ptr %parallel_for)
  %turn.next = add i64 %turn, 1
  br label %next
done:
  %result = phi i1 [%fine, %next], [false, %prepare]
  ret i1 %result
}

define internal i1 @tape(ptr %run, ptr %tape, ptr %frame) nounwind {
entry:
  %none = icmp eq ptr %tape, null
  br i1 %none, label %done, label %call
call:
  %result = call i64 %run(ptr %tape, ptr %frame)
  %ran = icmp ne i64 %result, 0
  br label %done
done:
  %fine = phi i1 [true, %entry], [%ran, %call]
  ret i1 %fine
}

define internal i1 @step(ptr %record, ptr %frame, ptr %workspace, ptr %parallel_for) nounwind {
  %head = load { ptr, i64, i64, i64 }, ptr %record
  %function = extractvalue { ptr, i64, i64, i64 } %head, 0
  %buffers = extractvalue { ptr, i64, i64, i64 } %head, 1
  %constants = extractvalue { ptr, i64, i64, i64 } %head, 2
  %dims = extractvalue { ptr, i64, i64, i64 } %head, 3
  %places = getelementptr i64, ptr %record, i64 4
  %bound = getelementptr i64, ptr %places, i64 %buffers
  %dim.places = getelementptr i64, ptr %bound, i64 %constants
  %pointers = add i64 %buffers, %constants
  %with.vector = add i64 %pointers, 1
  %args = alloca i64, i64 %with.vector
  %vector = alloca i64, i64 %dims
  call void @gather(ptr %args, ptr %frame, ptr %places, i64 %buffers)
  %bound.args = getelementptr i64, ptr %args, i64 %buffers
  %bound.bytes = mul i64 %constants, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %bound.args, ptr %bound, i64 %bound.bytes, i1 false)
  call void @gather(ptr %vector, ptr %frame, ptr %dim.places, i64 %dims)
  %vector.arg = getelementptr i64, ptr %args, i64 %pointers
  store ptr %vector, ptr %vector.arg
  %status = call i32 %function(ptr %args, ptr %workspace, ptr %parallel_for)
  %fine = icmp eq i32 %status, 0
  ret i1 %fine
}

define internal void @gather(ptr %into, ptr %from, ptr %places, i64 %count) nounwind {
entry:
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %copy]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %copy, label %done
copy:
  %place.at = getelementptr i64, ptr %places, i64 %i
  %place = load i64, ptr %place.at
  %source = getelementptr i64, ptr %from, i64 %place
  %word = load i64, ptr %source
  %target = getelementptr i64, ptr %into, i64 %i
  store i64 %word, ptr %target
  %i.next = add i64 %i, 1
  br label %next
done:
  ret void
}

; Makes one call %calls times, stores the nanoseconds, and returns the union of the statuses.
define i64 @repeat(ptr %function, ptr %args, ptr %workspace, ptr %parallel_for, i64 %calls,
                   ptr %nanoseconds) nounwind {
entry:
  %start = call i64 @now()
  br label %loop
loop:
  %made = phi i64 [0, %entry], [%next, %loop]
  %before = phi i32 [0, %entry], [%statuses, %loop]
  %status = call i32 %function(ptr %args, ptr %workspace, ptr %parallel_for)
  %statuses = or i32 %before, %status
  %next = add i64 %made, 1
  %more = icmp ult i64 %next, %calls
  br i1 %more, label %loop, label %done
done:
  %stop = call i64 @now()
  %taken = sub i64 %stop, %start
  store i64 %taken, ptr %nanoseconds
  %result = zext i32 %statuses to i64
  ret i64 %result
}

define internal i64 @now() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time) ; CLOCK_MONOTONIC
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %rest
  ret i64 %nanoseconds
}

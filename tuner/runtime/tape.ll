; Runs a tape, which tape.py writes. An instruction is four words of 32 bits: its operation, and the
; registers of its result and of its two operands. %frame holds the registers.

; Register 5 points to this, if a tape reserves memory or polls.
%Host = type { ptr, ptr, ptr, i64, [0 x { i64, i64, i64 }] }
; - i64 grow(ptr context, i64 block, i64 bytes) gives a block more than so many bytes, aligned to 64,
;   with what it held at their start. It returns 0 if it cannot.
; - i64 is_interrupted(ptr context) returns 0 if the call may go on.
; - Their context.
; - When the next poll is due, in nanoseconds.
; - Each block's address, its size, and the most that it was asked for since the host cleared that.
;   These and the time start as zeros.

declare double @log(double)
declare i32 @clock_gettime(i32, ptr)

; Returns 1, or 0 as soon as a check fails, a number overflows, a divisor is 0 or the host refuses.
define i64 @run(ptr %tape, ptr %frame) nounwind {
entry:
  br label %next
next:
  %at = phi ptr [%tape, %entry], [%after, %keep]
  %after = getelementptr i32, ptr %at, i64 4
  %instruction = load { i32, i32, i32, i32 }, ptr %at
  %operation = extractvalue { i32, i32, i32, i32 } %instruction, 0
  %into = extractvalue { i32, i32, i32, i32 } %instruction, 1
  %first = extractvalue { i32, i32, i32, i32 } %instruction, 2
  %second = extractvalue { i32, i32, i32, i32 } %instruction, 3
  %a.at = getelementptr i64, ptr %frame, i32 %first
  %b.at = getelementptr i64, ptr %frame, i32 %second
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %is.less = icmp slt i64 %a, %b
  switch i32 %operation, label %done [
    i32 $add, label %add  i32 $mul, label %mul  i32 $div, label %divisor  i32 $mod, label %divisor
    i32 $min, label %min  i32 $max, label %max  i32 $less, label %less  i32 $log, label %log
    i32 $at_least, label %at_least  i32 $load, label %load
    i32 $reserve, label %reserve  i32 $poll, label %poll  i32 $count, label %count
  ]
add:
  %sum = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %a, i64 %b)
  br label %inspect
mul:
  %product = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  br label %inspect
inspect:
  %pair = phi { i64, i1 } [%sum, %add], [%product, %mul]
  %exact = extractvalue { i64, i1 } %pair, 0
  %overflows = extractvalue { i64, i1 } %pair, 1
  br i1 %overflows, label %failed, label %keep
divisor:
  %by.zero = icmp eq i64 %b, 0
  br i1 %by.zero, label %failed, label %divide
divide:                                     ; Rounds down, as Python does.
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %signs = xor i64 %rest, %b
  %opposed = icmp slt i64 %signs, 0
  %inexact = icmp ne i64 %rest, 0
  %too.high = and i1 %opposed, %inexact
  %excess = zext i1 %too.high to i64
  %quotient = sub i64 %truncated, %excess
  %whole = mul i64 %quotient, %b
  %remainder = sub i64 %a, %whole
  %is.div = icmp eq i32 %operation, $div
  %divided = select i1 %is.div, i64 %quotient, i64 %remainder
  br label %keep
min:
  %least = select i1 %is.less, i64 %a, i64 %b
  br label %keep
max:
  %most = select i1 %is.less, i64 %b, i64 %a
  br label %keep
less:
  %flag = zext i1 %is.less to i64
  br label %keep
log:
  %real = sitofp i64 %a to double
  %scale = sitofp i64 %b to double
  %logarithm = call double @log(double %real)
  %scaled = fmul double %logarithm, %scale
  %steps = fptosi double %scaled to i64
  br label %keep
at_least:
  br i1 %is.less, label %failed, label %keep
load:                                       ; Word b of the array at address a
  %array = inttoptr i64 %a to ptr
  %word.at = getelementptr i64, ptr %array, i64 %b
  %word = load i64, ptr %word.at
  br label %keep
reserve:
  %address = call i64 @reserve(ptr %frame, i64 %a, i64 %b)
  %is.refused = icmp eq i64 %address, 0
  br i1 %is.refused, label %failed, label %keep
poll:
  %stops = call i1 @poll(ptr %frame)
  br i1 %stops, label %failed, label %keep
count:                                      ; Adds b to the word at address a, and gives what it was.
  %counter = inttoptr i64 %a to ptr
  %counted = atomicrmw add ptr %counter, i64 %b monotonic
  br label %keep
keep:
  %result = phi i64 [%exact, %inspect], [%divided, %divide], [%least, %min], [%most, %max],
                    [%flag, %less], [%steps, %log], [%a, %at_least], [%word, %load],
                    [%address, %reserve], [0, %poll], [%counted, %count]
  %result.at = getelementptr i64, ptr %frame, i32 %into
  store i64 %result, ptr %result.at
  br label %next
done:
  ret i64 1
failed:
  ret i64 0
}

; The address of a block with room for so many bytes, or 0.
define internal i64 @reserve(ptr %frame, i64 %block, i64 %bytes) nounwind {
entry:
  %host.at = getelementptr i64, ptr %frame, i64 5
  %host = load ptr, ptr %host.at
  %address.at = getelementptr %Host, ptr %host, i64 0, i32 4, i64 %block, i32 0
  %size.at = getelementptr %Host, ptr %host, i64 0, i32 4, i64 %block, i32 1
  %most.at = getelementptr %Host, ptr %host, i64 0, i32 4, i64 %block, i32 2
  %earlier = load i64, ptr %most.at
  %most = call i64 @llvm.smax.i64(i64 %earlier, i64 %bytes)
  store i64 %most, ptr %most.at
  %size = load i64, ptr %size.at
  %fits = icmp slt i64 %bytes, %size
  br i1 %fits, label %done, label %ask
ask:
  %head = load %Host, ptr %host
  %grow = extractvalue %Host %head, 0
  %context = extractvalue %Host %head, 2
  %answer = call i64 %grow(ptr %context, i64 %block, i64 %bytes)
  %is.refused = icmp eq i64 %answer, 0
  br i1 %is.refused, label %failed, label %done
done:
  %address = load i64, ptr %address.at
  ret i64 %address
failed:
  ret i64 0
}

; Whether the call must stop. The host is asked every 50 ms, since its answer may need a lock.
define internal i1 @poll(ptr %frame) nounwind {
entry:
  %time = alloca { i64, i64 }
  %host.at = getelementptr i64, ptr %frame, i64 5
  %host = load ptr, ptr %host.at
  %head = load %Host, ptr %host
  call i32 @clock_gettime(i32 6, ptr %time) ; CLOCK_MONOTONIC_COARSE
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  %due = extractvalue %Host %head, 3
  %is.early = icmp slt i64 %now, %due
  br i1 %is.early, label %no, label %ask
ask:
  %due.at = getelementptr %Host, ptr %host, i64 0, i32 3
  %later = add i64 %now, 50000000
  store i64 %later, ptr %due.at
  %is_interrupted = extractvalue %Host %head, 1
  %context = extractvalue %Host %head, 2
  %answer = call i64 %is_interrupted(ptr %context)
  %stops = icmp ne i64 %answer, 0
  ret i1 %stops
no:
  ret i1 false
}

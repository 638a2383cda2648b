; Runs a tape, which tape.py writes. An instruction is four words of 32 bits: its operation, and the
; registers of its result and of its two operands. %frame holds the registers.

declare double @log(double)

; Returns 1, or 0 as soon as a check fails, a number overflows or a divisor is 0.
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
keep:
  %result = phi i64 [%exact, %inspect], [%divided, %divide], [%least, %min], [%most, %max],
                    [%flag, %less], [%steps, %log], [%a, %at_least], [%word, %load]
  %result.at = getelementptr i64, ptr %frame, i32 %into
  store i64 %result, ptr %result.at
  br label %next
done:
  ret i64 1
failed:
  ret i64 0
}

"""Small programs written in IR by hand, to test the runtime apart from the code generator."""

from registry.target import Target
from tuner.runtime import jit
from tuner.runtime.entry import as_callable
from tuner.runtime.program import Argument, Function

PARAMETERS = "ptr %args, ptr %workspace, ptr %parallel_for"


def elementwise(symbol, count, pointers, body, threads=1):
    """A function that runs `body` for each %i below `count`; %p0, %p1, … point at element %i."""
    loads = "\n".join(
        f"%a{n}.at = getelementptr ptr, ptr %args, i64 {n}\n%a{n} = load ptr, ptr %a{n}.at"
        for n in range(pointers)
    )
    elements = "\n".join(f"%p{n} = getelementptr float, ptr %a{n}, i64 %i" for n in range(pointers))
    return f"""
    define internal void @{symbol}.task(ptr %args, i64 %begin, i64 %end, i64 %worker) {{
    entry:
      {loads}
      br label %loop
    loop:
      %i = phi i64 [%begin, %entry], [%next, %loop]
      {elements}
      {body}
      %next = add i64 %i, 1
      %more = icmp slt i64 %next, %end
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}
    define i32 @{symbol}({PARAMETERS}) {{
      call void %parallel_for(ptr @{symbol}.task, ptr %args, i64 {count}, i64 {threads})
      ret i32 0
    }}
    """


ADD = """%x = load float, ptr %p0
         %y = load float, ptr %p1
         %sum = fadd float %x, %y
         store float %sum, ptr %p2"""
SUBTRACT = "%difference = fsub float %x, %y\nstore float %difference, ptr %p3"


def native(source, inputs, outputs, shape, workspace_bytes=0):
    """The `run` function of `source` as a callable, with float32 arguments named by letters."""
    inputs, outputs = (
        tuple(Argument(name, shape, "float32") for name in names) for names in (inputs, outputs)
    )
    function = Function("run", inputs, outputs, (), workspace_bytes)
    host = Target.host()
    return as_callable(jit.load(jit.compile_object(source, host), host), function, ())

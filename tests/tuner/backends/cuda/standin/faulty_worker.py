"""A measuring worker that spoils the kernels of some block sizes."""

import dataclasses

from tuner.backends.cuda import codegen
from tuner.measure.workers import main as worker

ILLEGAL, IDLE = 64, 32
_SPOILERS = {
    ILLEGAL: "*(volatile int*)(threadIdx.x * 4ll + 1) = 0;",
    IDLE: "if (threadIdx.x) return;",
}


def spoiled(schedule, constants, within, generate=codegen.generate):
    program = generate(schedule, constants, within)
    spoiler = _SPOILERS.get(program.run.launches[0].block[0], "")
    head, brace, body = program.source.partition("__launch_bounds__")
    return dataclasses.replace(program, source=head + brace + body.replace("{", "{" + spoiler, 1))


if __name__ == "__main__":
    codegen.generate = spoiled
    worker.main()

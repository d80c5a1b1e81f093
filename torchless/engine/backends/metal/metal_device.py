"""tinygrad's Metal device. A Metal kernel has 31 parameters at most, so all its numbers travel as one."""

import re
import struct
from typing import Any

from torchless.engine.backends.common.gpu_device import Dispatch, GpuDevice
from torchless.engine.codegen.builder import Blueprint
from torchless.engine.codegen.gpu_builder import GpuBuilder
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.totals import totals
from torchless.errors import UnsupportedError

_MOST_BUFFERS = 30
_NUMBER = re.compile(r"constant (\w+)& (\w+), ")


class MetalBuilder(GpuBuilder):
    def finish(self, name: str) -> Blueprint:
        blueprint = super().finish(name)
        if blueprint.arguments.count("P") > _MOST_BUFFERS:
            raise UnsupportedError(f"a Metal kernel takes {_MOST_BUFFERS} tensors at most, and {name} needs more")
        prelude, signature, body = re.split(r"(kernel void .*\n)", blueprint.source)
        numbers = _NUMBER.findall(signature)
        fields = "".join(f"{kind} {field}; " for kind, field in numbers)
        signature = _NUMBER.sub("", signature).replace("uint3 gid", "constant Numbers& numbers, uint3 gid")
        unpacked = "".join(f"  const {kind} {field} = numbers.{field};\n" for kind, field in numbers)
        blueprint.source = f"{prelude}struct Numbers {{ {fields}}};\n{signature}{unpacked}{body}"
        return blueprint


class MetalDevice(GpuDevice):
    builder_class = MetalBuilder

    def _launcher(self, dispatch: Dispatch) -> Launch:
        from tinygrad.runtime.autogen.metal import MTLSize

        program, letters, groups, lanes, arrange, sizes = dispatch
        buffers, runtime = letters.count("P"), program.dev
        if buffers == len(letters):
            return super()._launcher(dispatch)
        if lanes[0] > program.max_total_threads:
            raise UnsupportedError(f"{program.name} needs {lanes[0]} threads in a group, more than {self.name} has")
        pack = struct.Struct(letters[buffers:] + "0q").pack

        def launch(*arguments: Any) -> None:
            self._require_own_process()
            parameters = arrange(arguments)
            numbers = pack(*parameters[buffers:], *sizes)
            totals.gpu_launches += 1
            with self._lock:
                commands = runtime.mtl_queue.commandBuffer().retained()
                encoder = commands.computeCommandEncoder().retained()
                encoder.setComputePipelineState(program.pipeline_state)
                for slot, buffer in enumerate(parameters[:buffers]):
                    encoder.setBuffer_offset_atIndex(buffer.buf, buffer.offset, slot)
                encoder.setBytes_length_atIndex(numbers, len(numbers), buffers)
                encoder.dispatchThreadgroups_threadsPerThreadgroup(MTLSize(*groups), MTLSize(*lanes))
                encoder.endEncoding()
                commands.commit()
                runtime.mtl_buffers_in_flight.append(commands)

        return launch

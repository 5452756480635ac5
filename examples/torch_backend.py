"""A `torch.compile` backend that lowers each captured graph for a target: `torch.compile(f, backend=lowering_for("dla"))`."""

import torch

import onnxlower


def lowering_for(target, executor="onnxruntime", **options):
    """`options` are those of `onnxlower.lower`. A graph that stays illegal runs in PyTorch."""

    def backend(graph, examples):
        module = onnxlower.load(torch.onnx.export(graph.eval(), tuple(examples), dynamo=True, verbose=False))
        result = onnxlower.lower(module, target, **options)
        names = [value.name for value in module.graph.inputs]

        def feed_of(tensors):
            return {name: each.detach().numpy() for name, each in zip(names, tensors, strict=True)}

        if not result.report.legal:
            return graph.forward
        if not (found := onnxlower.validate(module, result, inputs=feed_of(examples), executor=executor)):
            raise RuntimeError(str(found))
        return lambda *tensors: [
            torch.tensor(each) for each in onnxlower.execute(result, feed_of(tensors), executor)
        ]

    return backend

"""Walking a model's layers, and copying it layer by layer with changes."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
from numpy.typing import NDArray

from keras_condnets.errors import InputError
from keras_condnets.layers.described import Described
from keras_condnets.types import Tensor


class Rewriter:
    """Makes an exact, independent copy of a functional or Sequential model. Subclasses override `apply`.

    Unlike with `keras.models.clone_model`, the weights come along, nested models are rewritten too, and `context`,
    a tensor that a subclass may set at the top level, is passed into those nested models that `needs_context` picks.
    """

    def __init__(self) -> None:
        self.image: Tensor = None
        self.context: Tensor | None = None
        self._copies: dict[Any, Any] = {}

    def rewrite(self, model: keras.Model, channels: int | None = None) -> keras.Model:
        graph = graph_of(model)

        def like(x: Tensor) -> Tensor:
            return keras.Input(batch_shape=(*x.shape[:-1], channels or x.shape[-1]), dtype=x.dtype, name=x.name)

        inputs = keras.tree.map_structure(like, graph.input)
        self.image = image_among(keras.tree.flatten(inputs))
        return self._clone(graph, inputs)

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        """What the new model computes where the old one called `layer`."""
        return self.call_copy(layer, args, kwargs)

    def needs_context(self, nested: keras.Model) -> bool:
        return False

    def fit_weight(self, value: NDArray[Any], variable: keras.Variable) -> NDArray[Any] | None:
        """The value for a copy's variable, or `None` to leave it as it was initialised."""
        return value

    def call_copy(
        self, layer: keras.Layer, args: Any, kwargs: dict[str, Any], make: Callable[[], keras.Layer] | None = None
    ) -> Any:
        """Call the one copy of `layer`. A stand-in from `make` takes those of its weights that have the same names."""
        is_new = layer not in self._copies
        if is_new:
            self._copies[layer] = make() if make else copy_of(layer)
        twin = self._copies[layer]
        outputs = twin(*args, **kwargs)
        if is_new:
            sources = {variable.name: variable for variable in layer.weights}
            alike = type(twin) is type(layer) and len(twin.weights) == len(layer.weights)
            for i, variable in enumerate(twin.weights):
                source = layer.weights[i] if alike else sources.get(variable.name)
                if source is not None and (value := self.fit_weight(source.numpy(), variable)) is not None:
                    variable.assign(value)
            if isinstance(twin, keras.layers.Normalization):
                twin.finalize_state()  # It computes with a snapshot of its weights.
        return outputs

    def _clone(self, graph: keras.Model, inputs: Any) -> keras.Model:
        return keras.models.clone_model(graph, inputs, clone_function=lambda same: same, call_function=self._call)

    def _call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(operation, keras.Layer):  # Such as the `+` in `x + y`.
            return copy_of(operation)(*args, **kwargs)
        if not is_graph(operation):
            return self.apply(operation, *args, **kwargs)

        graph, tensors = graph_of(operation), keras.tree.flatten(args[0])
        with_context = self.needs_context(operation)
        tensors += [self.context] if with_context else []
        if operation not in self._copies:
            inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in tensors]
            outer, self.context = self.context, inputs[-1] if with_context else None
            # Keras wants every input used, so the context rides along as a second output while the graph is cloned.
            rider = (
                [keras.Input(batch_shape=outer.shape, dtype=outer.dtype)] if outer is not None and with_context else []
            )
            carrier = keras.Model([*graph.inputs, *rider], [*graph.outputs, *rider])
            outputs = self._clone(carrier, inputs).outputs[: len(graph.outputs)]
            outputs = keras.tree.pack_sequence_as(graph.output, outputs)
            self._copies[operation] = keras.Model(_lone(inputs), outputs, name=operation.name)
            self.context = outer
        return self._copies[operation](_lone(tensors), **{key: kwargs[key] for key in kwargs.keys() & {"training"}})


def image_among(inputs: list[Tensor]) -> Tensor:
    """The first input that holds images, or else volumes, or else the first of all."""
    return max(inputs, key=lambda x: (len(x.shape) == 4, len(x.shape) == 5))


def is_graph(layer: object) -> bool:
    """Whether this is a model that Keras knows the wiring of: a functional or a built Sequential one."""
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


def is_stock(model: object) -> bool:
    """Whether its wiring is all that it computes. A subclass of a functional model may have a `call` of its own."""
    return is_graph(model) and type(model).__module__.startswith("keras.")


def graph_of(model: keras.Model) -> keras.Model:
    """An uncompiled functional model over the same layers."""
    if isinstance(model, keras.Sequential):
        if not is_graph(model):
            raise InputError(f"{model.name} has no input shape yet. Begin it with `keras.Input`, or call `build`.")
        return keras.Model(_lone(model.inputs), _lone(model.outputs), name=model.name)
    if not is_graph(model):
        raise InputError(
            f"Expected a functional or Sequential model. {type(model).__name__} is subclassed, so its wiring is Python "
            "code that cannot be rewritten. Rebuild it with `keras.Model(inputs, outputs)`."
        )
    return keras.Model(model.input, model.output, name=model.name)


def copy_of(layer: Any, **changes: Any) -> Any:
    """An unbuilt layer with the same settings, apart from `changes`."""
    if isinstance(layer, keras.layers.Lambda):  # Its config holds marshalled code, which loses the function's globals.
        shape = layer.output.shape[1:] if "output_shape" in layer.get_config() else None
        return keras.layers.Lambda(layer.function, shape, layer.mask, layer.arguments, name=layer.name)
    try:
        twin = type(layer).from_config(layer.get_config() | changes)
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"Layer {layer.name!r} cannot be copied: it needs a working `get_config`. {error}") from error
    if isinstance(layer, Described):
        twin.seen, twin.summary, twin.note, twin.watching = layer.seen, layer.summary, layer.note, layer.watching
    return twin


def _lone(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def all_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """A model's layers from input to output, with nested models opened up."""
    for layer in model.layers:
        yield from all_layers(layer) if is_graph(layer) else [layer]


def tap(model: keras.Model, layer: keras.Layer) -> keras.Model:
    """A model over the same weights that gives `[input, output]` of `layer`, however deeply that is nested."""
    found: list[Any] = []

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = operation(*args, **kwargs)
        if operation is layer:
            found.append([keras.tree.flatten(x)[0] for x in (args, outputs)])
        elif is_graph(operation) and layer in all_layers(operation):
            found.append(tap(operation, layer)(*args))
        return outputs

    clone = keras.models.clone_model(graph_of(model), clone_function=lambda same: same, call_function=call)
    # Keras cannot nest a model whose input is also an output, as it would be for the first layer.
    return keras.Model(clone.input, [keras.layers.Identity(dtype="float32")(x) for x in found[0]])


def with_outputs(model: keras.Model, names: Collection[str]) -> keras.Model:
    """A model over the same weights that gives `[output, {name: output}]` for those of `names` that it has."""
    graph, found = graph_of(model), {}

    def holds_any(operation: Any) -> bool:
        inner = graph_of(operation).operations if is_graph(operation) else ()
        return any(each.name in names or holds_any(each) for each in inner)

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if holds_any(operation):
            outputs, inner = with_outputs(operation, names)(*args)
            found.update(inner)
            return outputs
        outputs = operation(*args, **kwargs)
        found.update({operation.name: outputs} if operation.name in names else {})
        return outputs

    if any(map(holds_any, graph.operations)):
        graph = keras.models.clone_model(graph, clone_function=lambda same: same, call_function=call)
    else:  # Much quicker. `operation.output` would tell only of its first use, which may be in another model.
        nodes = (node for nodes in graph._nodes_by_depth.values() for node in nodes)
        found = {node.operation.name: node.outputs[0] for node in nodes if node.operation.name in names}
    return keras.Model(graph.input, [graph.output, found], name=model.name)


def in_float32(model: keras.Model) -> keras.Model:
    """`model` itself if it has no half-precision layer."""
    if not any(layer.compute_dtype in ("float16", "bfloat16") for layer in all_layers(model)):
        return model
    return with_policy(model, "float32")


def with_policy(model: keras.Model, policy: str) -> keras.Model:
    """A copy with this Keras dtype policy. The layer that gives the output is float32 under any of them."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)  # For the layers that a layer makes inside itself.
    try:
        return _Caster(policy, last=[*all_layers(model)][-1]).rewrite(model)
    finally:
        keras.config.set_dtype_policy(before)


def round_kernels(model: keras.Model) -> None:
    """Round the trainable kernels to bfloat16, as mixed precision does before each use. They then compress to half."""
    for variable in model.trainable_weights:
        if variable.ndim > 1:
            variable.assign(variable.numpy().astype("bfloat16").astype(variable.dtype))


class _Caster(Rewriter):
    def __init__(self, policy: str, last: keras.Layer) -> None:
        super().__init__()
        self.policy, self.last = policy, last

    def apply(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        dtype = "float32" if layer is self.last else self.policy
        return self.call_copy(layer, args, kwargs, make=lambda: copy_of(layer, dtype=dtype))

"""Gives a stock Keras network the weights of one of ours, layer by name."""

import keras

from cganmotion.layers import Deconv
from data_tools.nn.layers import Filter


def copy_weights(ours: keras.Model, stock: keras.Model) -> None:
    for layer in ours.layers:
        twin = stock.get_layer(layer.name)
        if not isinstance(layer, Filter):
            twin.set_weights(layer.get_weights())
            continue
        kernel = layer.kernel.numpy()
        twin.kernel.assign(kernel.swapaxes(3, 4) if isinstance(layer, Deconv) else kernel)
        if layer.normalise:
            values = [one.numpy() for one in (layer.gamma, layer.bias, layer.mean, layer.variance)]
            stock.get_layer(f"{layer.name}_norm").set_weights(values)
        else:
            twin.bias.assign(layer.bias)

"""Fits a small convolutional network on the torch back end."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
layers = [keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.BatchNormalization(), keras.layers.MaxPool2D()]
model = keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Flatten(), keras.layers.Dense(3, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
pictures, labels = np.random.rand(8, 8, 8, 1).astype("float32"), np.random.randint(3, size=8)
results = [model.fit(pictures, labels, batch_size=4).history, model.predict(pictures)]

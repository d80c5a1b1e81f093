"""PyTorch's semantics: tensors, storages, views, promotion, dispatch, autograd and random streams."""

import torchless.engine

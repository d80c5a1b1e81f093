"""Predicts masks from a point with a tiny SAM."""

import numpy as np
from segment_anything import SamPredictor, modeling

encoder = modeling.ImageEncoderViT(
    64, embed_dim=16, depth=1, num_heads=2, out_chans=32, use_rel_pos=True, window_size=3
)
decoder = modeling.MaskDecoder(transformer_dim=32, transformer=modeling.TwoWayTransformer(1, 32, 2, 32))
predictor = SamPredictor(modeling.Sam(encoder, modeling.PromptEncoder(32, (4, 4), (64, 64), 8), decoder).eval())
predictor.set_image(np.random.randint(255, size=(48, 64, 3), dtype=np.uint8))
results = predictor.predict(np.array([[20, 20]]), np.array([1]), return_logits=True)

"""A frozen pretrained backbone, with a proposal head and a verifier that train in seconds."""

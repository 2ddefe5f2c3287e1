"""The cascade: propose and verify with the network, then fuse with templates and the parse."""

"""Flash attention, causal or bidirectional, with dropout, padding masks and packed documents."""

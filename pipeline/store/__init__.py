"""The embedding store: one LMDB on local disk, shared by stages, processes and runs."""

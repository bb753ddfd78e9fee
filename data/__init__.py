"""Scene records, their HDF5 store, and annotation readers. Shared by every model."""

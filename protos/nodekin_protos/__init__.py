"""The gRPC protocol: the .proto files, their generated stubs, the metadata keys and the matrix codec."""

"""The gRPC server: transport, authorization and admission control around the engine and the store."""

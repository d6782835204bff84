"""The HTTP API and the console. Routes call the methods of `Client`, which enter the dispatcher."""

"""Answers embed, recommend and explain requests, independently of the transport."""

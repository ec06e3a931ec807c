"""A shop's assistant under FastAPI, to start a service from: python -m examples.assistant"""

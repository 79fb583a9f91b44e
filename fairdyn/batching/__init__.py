"""Tokenization, and the arrangement of requests into prefix trees and padded batches."""

"""What tests in several areas share."""

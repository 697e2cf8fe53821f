"""Tests of many hosts, and of one host with a store."""

"""Payloads that a schema explains: ROS, protobuf, JSON, CAN with a DBC, and GNSS sentences.

A schema comes from somebody's file. It is read as data, and no code is ever generated from it.
"""

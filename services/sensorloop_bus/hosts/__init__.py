"""Channels between the hosts that share a Redis. Each bus pulls what its subscribers want.

On the publisher's host an `Outlet` is a subscriber for each stream; on the subscriber's, an `Inlet`
is their publisher. So queues, back-pressure and gaps work as they do within one host.
"""

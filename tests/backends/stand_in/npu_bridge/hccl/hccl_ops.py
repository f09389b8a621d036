"""HCCL's collectives for a job of one rank."""

import tensorflow.compat.v1 as tf


def allreduce(tensor, reduction):
    return tf.identity(tensor, name="HcomAllReduce")


def allgather(tensor, rank_size):
    return tf.identity(tensor, name="HcomAllGather")


def broadcast(tensor, root_rank):
    return [tf.identity(each, name="HcomBroadcast") for each in tensor]


def all_to_all_v(send_data, send_counts, send_displacements, recv_counts, recv_displacements):
    start = send_displacements[0]
    return tf.identity(tf.reshape(send_data, [-1])[start : start + recv_counts[0]], "HcomAllToAllV")

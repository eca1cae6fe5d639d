"""Mixes of traits and moves. Rare meetings hide in an even one."""

from fluxlite.sim.trials.scheduler.moves import SchedulerTrial


class Placement(SchedulerTrial):
    """Few jobs wait, so most moves end in a grant."""

    moves, per_seed, most_waiting, curiosity = 20, 1.1, 3, 0.15
    shares = {
        "crowd": 0.6,
        "gaps": 1,
        "GPU jobs": 0.35,
        "GPUs": 0.9,
        "GPU parts": 0.55,
        "memory": 0.6,
        "pools": 0.35,
        "queues": 0.5,
        "no limits": 0.3,
        "sched-simple": 0.35,
    }
    leans = {
        "submit": 1.3,
        "end_job": 2,
        "cancel": 2,
        "configure": 2,
        "restart": 2,
        "change_node": 2,
        "wait": 0.2,
    }


class Stream(SchedulerTrial):
    """Jobs of one core on a full cluster, for which the scheduler has short cuts."""

    moves, per_seed, most_waiting, curiosity = 14, 1.1, 7, 0.05
    shares = {
        "one core": 1,
        "crowd": 0.9,
        "few nodes": 0.7,
        "many plans": 0.2,
        "GPUs": 0.5,
        "memory": 0.5,
        "pools": 0.3,
        "queues": 0.7,
        "reservations": 0.3,
        "no limits": 0.5,
    }
    leans = {"end_job": 3, "submit": 0.7, "drain_or_undrain": 2}


class Backfill(SchedulerTrial):
    moves, per_seed, most_waiting, curiosity = 24, 0.8, 7, 0.2
    shares = {
        "crowd": 0.7,
        "gaps": 0.5,
        "many ends": 0.5,
        "many plans": 0.45,
        "GPUs": 0.35,
        "GPU parts": 0.7,
        "memory": 0.4,
        "pools": 0.2,
        "queues": 0.4,
        "reservations": 0.3,
        "no limits": 0.6,
        "small jobs": 0.4,
        "hurry": 0.3,
        "sched-simple": 0.1,
    }
    leans = {"end_job": 0.7, "end_at_limit": 1.3, "submit_what_fits": 2}


class SharedGpus(SchedulerTrial):
    """Several jobs have planned starts on the same few GPUs."""

    moves, per_seed, most_waiting, curiosity = 18, 0.45, 5, 0.25
    shares = {
        "GPU jobs": 1,
        "gaps": 0.5,
        "crowd": 1,
        "few nodes": 1,
        "narrow jobs": 0.7,
        "many plans": 0.9,
        "sched-simple": 0.2,
        "no limits": 0.4,
    }
    leans = {"end_at_limit": 2, "change_limit": 2, "lose_or_find_gpu": 2, "restart": 0.5}


class Pools(SchedulerTrial):
    """Jobs of two queues want the same units, and people ask why they wait."""

    moves, per_seed, most_waiting, curiosity = 10, 0.55, 5, 0.35
    shares = {
        "pool jobs": 1,
        "crowd": 1,
        "gaps": 0.8,
        "narrow jobs": 0.8,
        "queues": 0.85,
        "preemption": 0.35,
        "sched-simple": 0.5,
    }
    leans = {"set_pool": 3, "drain_or_undrain": 2, "restart": 0.3, "wait": 0.3, "end_at_limit": 0.3}


class Reserved(SchedulerTrial):
    """Reservations keep some jobs out of the line, and others pass those."""

    moves, per_seed, most_waiting, curiosity = 20, 0.55, 6, 0.15
    shares = {
        "reservations": 1,
        "crowd": 0.5,
        "many ends": 0.5,
        "few nodes": 0.7,
        "small jobs": 0.6,
        "many plans": 0.5,
        "no limits": 0.4,
    }
    leans = {"update": 2, "submit_in_reservation": 2, "restart": 0.5}


class Preemption(SchedulerTrial):
    moves, per_seed, most_waiting, curiosity = 18, 0.9, 4, 0.08
    shares = {
        "preemption": 1,
        "crowd": 1,
        "many ends": 0.35,
        "many plans": 0.2,
        "GPU jobs": 0.25,
        "GPUs": 0.35,
        "GPU parts": 0.7,
        "memory": 0.25,
        "pool jobs": 0.35,
        "queues": 0.4,
        "reservations": 0.4,
        "no limits": 0.4,
        "few nodes": 0.5,
        "hurry": 0.6,
        "sched-simple": 0.2,
    }
    leans = {
        "submit": 0.6,
        "end_job": 0.4,
        "end_at_limit": 0.4,
        "end_victim": 1.8,
        "cancel": 1.5,
        "restart": 2,
    }


class Rivals(SchedulerTrial):
    """Small jobs preempt on the same few nodes, and their victims are slow to go."""

    moves, per_seed, most_waiting, curiosity = 16, 1, 5, 0.05
    shares = {
        "preemption": 1,
        "crowd": 1,
        "few nodes": 1,
        "narrow jobs": 1,
        "many ends": 0.5,
        "GPU jobs": 0.45,
        "GPUs": 0.4,
        "GPU parts": 0.5,
        "pools": 0.3,
        "memory": 0.2,
        "hurry": 0.5,
        "sched-simple": 0.3,
    }
    leans = {
        "submit": 0.6,
        "end_job": 0.4,
        "end_at_limit": 0.1,
        "wait": 0.2,
        "end_victim": 2.5,
        "update": 2,
        "lose_or_find_gpu": 2,
        "restart": 2,
    }


MIXES = Placement, Stream, Backfill, SharedGpus, Pools, Reserved, Preemption, Rivals

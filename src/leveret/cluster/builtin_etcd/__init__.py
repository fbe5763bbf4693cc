"""The etcd that the nodes run themselves, when they are given seeds and no etcd of the user's.

Start in `supervisor.py`. A starting node finds or founds the store in `bootstrap`, and joins the
cluster as a client of it. Only then may it become a member, as `plan` decides and `membership`
carries out.

A *store* is one etcd cluster with its keys. A *member* is one of its processes: a *voter*, or a
*learner* that is still catching up. To *found* a store is to start its first member.
"""

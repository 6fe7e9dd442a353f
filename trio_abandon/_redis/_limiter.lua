-- The server's half of SharedRateLimiter. One call is one atomic step.
--
-- As in RateLimiter, a call pays at the moment that it is let through, and only if the
-- buckets hold its cost then. That alone keeps the limits. The rest is fairness: a call
-- that must wait leaves a ticket in the queue, and nobody behind it may take the tokens
-- that it needs. Its process sleeps for as long as it was told, and asks again.
--
-- Times are seconds on the server's clock. Amounts are tables by bucket name.

local STATE, QUEUE, RECEIPTS = KEYS[1], KEYS[2], KEYS[3]
local settings = cjson.decode(ARGV[1])
local call = cjson.decode(ARGV[2])

-- Seconds, about five steps of a float that holds today's time.
local ROUNDING = 1e-6

-- The tickets that are read at a time.
local PAGE = 64

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

-- Lua's own conversion keeps 14 digits, too few for a time.
local function exact(number)
    return string.format('%.17g', number)
end

---- The buckets ----------------------------------------------------------------------

local stored = redis.call(
    'HMGET', STATE, 'paused_until', 'turn_since', 'taken_at', 'refunded_at')
local paused_until = tonumber(stored[1]) or 0
-- The front ticket's turn began no earlier than this.
local turn_since = math.min(tonumber(stored[2]) or now, now)
-- When tokens were last taken out, and last refunded.
local taken_at, refunded_at = tonumber(stored[3]) or 0, tonumber(stored[4]) or 0

-- A bucket held `tokens` at the time `counted`, and the tickets want `queued` of it.
local buckets = {}
for name, limit in pairs(settings.buckets) do
    local fields = redis.call(
        'HMGET', STATE, 'tokens:' .. name, 'counted:' .. name, 'queued:' .. name)
    buckets[name] = {
        rate = limit[1],
        burst = limit[2],
        tokens = tonumber(fields[1]) or limit[2],
        counted = math.min(tonumber(fields[2]) or now, now),
        queued = tonumber(fields[3]) or 0,
    }
end

local function level_at(bucket, time)
    return math.min(bucket.tokens + (time - bucket.counted) * bucket.rate, bucket.burst)
end

-- The first moment, from `start` on, by which all of `amounts` can have been paid.
local function time_to_pay(amounts, start)
    start = math.max(start, paused_until)
    local time = start
    for name, bucket in pairs(buckets) do
        local from = math.max(start, bucket.counted)
        local missing = (amounts[name] or 0) - level_at(bucket, from)
        if missing > 0 then
            time = math.max(time, from + missing / bucket.rate)
        end
    end
    return time
end

local function credit(amounts, sign)
    for name, bucket in pairs(buckets) do
        local tokens = bucket.tokens + sign * (amounts[name] or 0)
        if tokens < bucket.tokens then
            taken_at = now
        end
        bucket.tokens = math.min(tokens, bucket.burst)
    end
end

-- What may come back of `costs`, which were paid at `paid_at` by a cancelled call.
--
-- Without that call a bucket might have been full since, and what flowed in would have
-- spilled. If others have taken that, the whole cost on top would be more than a burst.
-- So we keep back all that has flowed in, and after a refund we cannot say how much.
local function still_missing(costs, paid_at)
    if taken_at <= paid_at then
        return costs
    end
    local missing = {}
    if refunded_at < paid_at then
        for name, bucket in pairs(buckets) do
            local refill = (taken_at - paid_at) * bucket.rate
            missing[name] = math.max((costs[name] or 0) - refill, 0)
        end
    end
    return missing
end

local function add_to(total, amounts)
    for name, amount in pairs(amounts) do
        total[name] = (total[name] or 0) + amount
    end
end

local function queued_amounts()
    local amounts = {}
    for name, bucket in pairs(buckets) do
        amounts[name] = bucket.queued
    end
    return amounts
end

---- The queue ------------------------------------------------------------------------

local front_may_have_moved = false

local function get_ticket(id)
    local ticket = redis.call('HGET', STATE, 'ticket:' .. id)
    return ticket and cjson.decode(ticket)
end

local function front_id()
    return redis.call('ZRANGE', QUEUE, 0, 0)[1]
end

local function count_queued(costs, sign)
    for name, bucket in pairs(buckets) do
        bucket.queued = math.max(bucket.queued + sign * (costs[name] or 0), 0)
    end
end

local function enqueue(id, ticket, arrived)
    redis.call('ZADD', QUEUE, exact(arrived), id)
    redis.call('HSET', STATE, 'ticket:' .. id, cjson.encode(ticket))
    count_queued(ticket.costs, 1)
    if front_id() == id then
        turn_since = now
    end
end

local function dequeue(id)
    local ticket = get_ticket(id)
    if front_id() == id then
        turn_since = now
    end
    redis.call('ZREM', QUEUE, id)
    if ticket then
        redis.call('HDEL', STATE, 'ticket:' .. id)
        count_queued(ticket.costs, -1)
        front_may_have_moved = true
    end
end

local function inbox_of(id)
    return string.match(id, '^[^:]*')
end

-- Set a waiter's alarm. It is only a shortcut, so a refusal to publish is no error.
local function tell(id, wait)
    redis.pcall('PUBLISH', settings.inboxes .. inbox_of(id), id .. ' ' .. exact(wait))
end

-- Drop the front tickets whose turn has come and gone: their process may be dead. A
-- turn is held for as long as the ticket's own tokens take to refill, so that it wastes
-- no more than those. Returns when the turn of the ticket that is then in front ends.
local function drop_missed_turns()
    while true do
        local id = front_id()
        if not id then
            return now
        end
        local ticket = get_ticket(id)
        if ticket then
            local turn = time_to_pay(ticket.costs, turn_since)
            if id == call.id or turn + ticket.hold > now then
                turn_since = math.min(turn, now)
                return turn + ticket.hold
            end
            dequeue(id)
            turn_since = turn + ticket.hold
            tell(id, 0)
        else  -- a server that is short of memory has evicted STATE
            dequeue(id)
        end
    end
end

-- Tell the front ticket when its turn is. If its process is dead, the others would
-- sleep through a refund, so tell the first ticket of one other process too.
local function wake_front()
    local amounts, first_inbox = {}, nil
    for _, id in ipairs(redis.call('ZRANGE', QUEUE, 0, PAGE - 1)) do
        local ticket = get_ticket(id)
        if ticket then
            add_to(amounts, ticket.costs)
        end
        if ticket and inbox_of(id) ~= first_inbox then
            local turn = time_to_pay(amounts, now)
            if ticket.give_up and turn > ticket.give_up then
                turn = now  -- to come and be refused
            end
            tell(id, turn - now)
            if first_inbox then
                return
            end
            first_inbox = inbox_of(id)
        end
    end
end

---- The calls ------------------------------------------------------------------------

-- A receipt says that a call has had its effect. The client sends a call again if the
-- reply is lost, and must not take or refund twice.
local function has_receipt(id)
    return redis.call('ZSCORE', RECEIPTS, id)
end

local function give_receipt(id)
    redis.call('ZREMRANGEBYSCORE', RECEIPTS, '-inf', exact(now - settings.receipts))
    redis.call('ZADD', RECEIPTS, exact(now), id)
    redis.call('PEXPIRE', RECEIPTS, math.ceil(settings.receipts * 1000))
end

-- What a call that arrived at `arrived` needs: its own costs, and all before it.
--
-- After a long pause, thousands of waiters ask again, and reading the whole queue for each
-- would hold the server up. So we stop once it is clear that the call must wait. The
-- result is then too low, and a second one fills in the unread tickets at their average.
local function amounts_up_to(arrived)
    if arrived == now then
        local amounts = queued_amounts()
        add_to(amounts, call.costs)
        return amounts, amounts
    end
    local amounts = {}
    add_to(amounts, call.costs)
    local ahead = redis.call('ZCOUNT', QUEUE, '-inf', '(' .. exact(arrived))
    for first = 0, ahead - 1, PAGE do
        if first > 0 and time_to_pay(amounts, now) > now then
            local share = ahead / redis.call('ZCARD', QUEUE)
            local likely = {}
            for name, bucket in pairs(buckets) do
                likely[name] = share * bucket.queued + (call.costs[name] or 0)
            end
            return amounts, likely
        end
        local last = math.min(first + PAGE, ahead) - 1
        for _, id in ipairs(redis.call('ZRANGE', QUEUE, first, last)) do
            add_to(amounts, (get_ticket(id) or {costs = {}}).costs)
        end
    end
    return amounts, amounts
end

-- For how long this call's turn is held. A live process can miss one too, being busy or
-- far away. It then comes back to its old place, and gets twice as long each time, so
-- that quicker processes cannot starve it.
local function hold_for_call()
    local hold = 0
    for name, bucket in pairs(buckets) do
        hold = math.max(hold, (call.costs[name] or 0) / bucket.rate)
    end
    if call.hold then
        hold = math.max(hold, math.min(2 * call.hold + 0.01, 10))
    end
    return hold
end

local function fits_in_buckets(amounts)
    for name, bucket in pairs(buckets) do
        if (amounts[name] or 0) > bucket.burst then
            return false
        end
    end
    return true
end

local actions = {}

-- Replies {0} for taken, {1, retry_after} for refused, or {2, wait, arrived, hold}. A
-- call that asks again brings back the last two.
function actions.acquire(front_turn_ends)
    if has_receipt(call.id) or has_receipt('left:' .. call.id) then
        return {0}
    end
    local ticket = get_ticket(call.id)
    local arrived = tonumber(redis.call('ZSCORE', QUEUE, call.id) or call.arrived) or now
    local amounts, likely_amounts = amounts_up_to(arrived)
    local turn = time_to_pay(amounts, now)
    if turn <= now then
        dequeue(call.id)
        credit(call.costs, -1)
        give_receipt(call.id)
        return {0}
    end

    local give_up = nil
    if settings.max_wait then
        give_up = arrived + settings.longest_wait
        local last_turn = give_up
        if arrived == now then
            last_turn = now + settings.max_wait + ROUNDING
        end
        if turn > last_turn then
            dequeue(call.id)
            return {1, exact(math.max(turn - now - settings.max_wait, 0))}
        end
    end

    if not ticket then
        ticket = {costs = call.costs, hold = hold_for_call(), give_up = give_up}
        enqueue(call.id, ticket, arrived)
    end
    -- An average only sets the alarm, and never grants or refuses. If it is too early, the
    -- call asks again. If it is too late, `wake_front` tells it in time.
    turn = math.max(turn, time_to_pay(likely_amounts, now))
    if not fits_in_buckets(amounts) and front_id() ~= call.id then
        -- It cannot go before the front has, so need not ask again until that has paid,
        -- which `wake_front` will tell, or has missed its turn.
        turn = math.max(turn, front_turn_ends)
    end
    turn = math.min(turn, give_up or math.huge)
    return {2, exact(turn - now), exact(arrived), exact(ticket.hold)}
end

-- Calls that were cancelled or failed, and may or may not have been let through. One of
-- them may even be on its way here still, so each leaves a receipt that stops it.
function actions.leave()
    for id, costs in pairs(call.calls) do
        if not has_receipt('left:' .. id) then
            give_receipt('left:' .. id)
            dequeue(id)
            local paid_at = tonumber(has_receipt(id))
            if paid_at then
                credit(still_missing(costs, paid_at), 1)
                front_may_have_moved = true
            end
        end
    end
    return {0}
end

function actions.refund()
    if not has_receipt(call.id) then
        give_receipt(call.id)
        credit(call.costs, 1)
        refunded_at = now
        front_may_have_moved = true
    end
    return {0}
end

function actions.pause()
    paused_until = math.max(paused_until, now + call.seconds)
    front_may_have_moved = true
    return {0}
end

---- One step -------------------------------------------------------------------------

local function save()
    local is_empty = not front_id()
    local fields = {
        'paused_until', exact(paused_until), 'turn_since', exact(turn_since),
        'taken_at', exact(taken_at), 'refunded_at', exact(refunded_at),
    }
    local needed = {}
    for name, bucket in pairs(buckets) do
        if is_empty then
            bucket.queued = 0  -- which sheds what rounding has left in the sum
        end
        for _, field in ipairs({'tokens', 'counted', 'queued'}) do
            table.insert(fields, field .. ':' .. name)
            table.insert(fields, exact(bucket[field]))
        end
        needed[name] = bucket.queued + bucket.burst
    end
    redis.call('HSET', STATE, unpack(fields))

    -- A limiter with no keys is a full one, so they can go once it would be full. A
    -- process with other buckets may have asked for longer.
    local life = math.min(time_to_pay(needed, now) - now + 1, 1e12) * 1000
    life = string.format('%d', math.max(life, redis.call('PTTL', STATE)))
    redis.call('PEXPIRE', STATE, life)
    if not is_empty then
        redis.call('PEXPIRE', QUEUE, life)
    end
end

local front_turn_ends = drop_missed_turns()
for _, bucket in pairs(buckets) do
    bucket.tokens, bucket.counted = level_at(bucket, now), now
end
local reply = actions[call.action](front_turn_ends)
if front_may_have_moved then
    wake_front()
end
save()
return reply

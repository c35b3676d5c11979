#include "pool/shares.h"

#include <math.h>

static bool is_companion(const ShareDemand *demand) {
    return demand->purpose != PURPOSE_CHAT && !demand->is_pinned && demand->least <= 1;
}

static double companion_share(const ShareDemand *demand) {
    return fmax(demand->least, fmin(demand->wanted, ENCODER_SHARE));
}

// Fails unless the model of `index`, or for an encoder some chat model, fits beside that room and the pinned models.
static bool find_companions_room(const ShareDemand *demands, size_t count, size_t index, double *room) {
    double largest[PURPOSE_RERANKING + 1] = {0}, pinned = 0, chat = INFINITY;
    for (const ShareDemand *demand = demands; demand < demands + count; demand++) {
        if (demand->least > 1) continue;
        if (is_companion(demand)) largest[demand->purpose] = fmax(largest[demand->purpose], companion_share(demand));
        if (demand->is_pinned) pinned += demand->least;
        if (demand->purpose == PURPOSE_CHAT && (demand == demands + index || demands[index].purpose != PURPOSE_CHAT))
            chat = fmin(chat, demand->is_pinned ? 0 : demand->least);
    }
    *room = largest[PURPOSE_EMBEDDING] + largest[PURPOSE_RERANKING];
    return *room + pinned + chat <= 1;
}

// Divides what `room` leaves among the models that it is not for.
static double divide(const ShareDemand *demands, size_t count, size_t index, double room) {
    double whole = 1 - room;
    ShareDemand pinned = {0}, other = {0};
    double all_wanted = 0;
    for (const ShareDemand *demand = demands; demand < demands + count; demand++) {
        if (demand->least > whole || (room > 0 && is_companion(demand))) continue;
        all_wanted += demand->wanted;
        pinned.least += demand->is_pinned ? demand->least : 0;
        pinned.wanted += demand->is_pinned ? demand->wanted : 0;
    }
    const ShareDemand *own = &demands[index];
    if (own->least > 1) return 1;
    if (all_wanted <= whole) return own->wanted / all_wanted * whole;

    for (const ShareDemand *demand = demands; demand < demands + count; demand++) {
        if (demand->is_pinned || pinned.least + demand->least > whole || (room > 0 && is_companion(demand))) continue;
        other = (ShareDemand){.least = fmax(other.least, demand->least), .wanted = fmax(other.wanted, demand->wanted)};
    }
    // Beyond the least, the pinned models and the largest other one each get the same part of what they want.
    double spare = whole - pinned.least - other.least,
           extra = pinned.wanted + other.wanted - pinned.least - other.least;
    double part = spare >= extra ? 1 : spare <= 0 ? 0 : spare / extra;
    if (own->is_pinned) return own->least + part * (own->wanted - own->least);
    return fmax(0, fmin(own->wanted, whole - pinned.least - part * (pinned.wanted - pinned.least)));
}

double share_of(const ShareDemand *demands, size_t count, size_t index) {
    double room;
    if (!find_companions_room(demands, count, index, &room)) room = 0;
    return room > 0 && is_companion(&demands[index]) ? companion_share(&demands[index])
                                                     : divide(demands, count, index, room);
}

bool shares_prefer_gpus(ShareDemand *demands, const ShareDemand *on_gpus, size_t count, size_t index) {
    double chats_wish = 0, chats_least = 0, room;
    for (const ShareDemand *demand = demands; demand < demands + count; demand++) {
        if (demand->purpose != PURPOSE_CHAT || demand->least > 1) continue;
        chats_wish = fmax(chats_wish, demand->wanted);
        chats_least = fmax(chats_least, demand->least);
    }
    // What lies beyond a chat model's least is its context, of which an encoder that could use the CPU takes little.
    double most = fmax(ENCODER_SHARE * (1 - chats_least), 1 - chats_wish);
    for (size_t i = 0; i < count; i++) {
        if (demands[i].purpose == PURPOSE_CHAT || demands[i].least > 1) continue;
        if (on_gpus[i].least > most) continue;
        demands[i].least = on_gpus[i].least;
        demands[i].wanted = on_gpus[i].wanted;
    }
    return find_companions_room(demands, count, index, &room);
}
